noria_library(base
  SOURCES ca_bundle.cpp cores.cpp files.cpp mapping.cpp parallel.cpp random_id.cpp
  LINKS Boost::headers fmt::fmt spdlog::spdlog Threads::Threads)
