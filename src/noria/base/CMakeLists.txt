noria_library(base SOURCES files.cpp parallel.cpp LINKS fmt::fmt spdlog::spdlog Threads::Threads)
