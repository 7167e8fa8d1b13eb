noria_library(base
  SOURCES files.cpp mapping.cpp parallel.cpp random_id.cpp
  LINKS fmt::fmt spdlog::spdlog Threads::Threads)
