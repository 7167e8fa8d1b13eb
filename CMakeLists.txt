cmake_minimum_required(VERSION 3.25)
project(noria LANGUAGES CXX)

option(NORIA_ENGINE "Build the half that needs libtorch: model, trainer and replica" ON)
option(NORIA_PYTHON "Build the Python extension modules" ON)
option(NORIA_TESTS "Build the C++ tests and benchmarks" OFF)
option(NORIA_FUZZ "Build the libFuzzer targets, as fuzz/run.sh does" OFF)
set(NORIA_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# Lowest layer first: a folder may link only folders that come before it.
noria_add_folders(base metrics net store weights sync resume router rollout)
if(NORIA_ENGINE)
  noria_add_folders(model train serve)
endif()
if(NORIA_PYTHON)
  add_subdirectory(bindings)
  # What these modules were built from, which `noria launch` ships to the jobs that must build them again.
  install(DIRECTORY bindings cmake scripts src DESTINATION noria/_source USE_SOURCE_PERMISSIONS
          PATTERN ".*" EXCLUDE PATTERN "__pycache__" EXCLUDE)
  install(FILES CMakeLists.txt LICENSE README.md constraints.txt pyproject.toml DESTINATION noria/_source)
endif()
if(NORIA_FUZZ)
  add_subdirectory(fuzz)
endif()
