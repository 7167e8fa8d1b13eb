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
include(cmake/Cuda.cmake)
include(cmake/Package.cmake)

# Lowest layer first: a folder may link only folders that come before it.
set(core_folders base metrics net store weights sync resume router rollout run)
noria_add_folders(${core_folders})
if(NORIA_ENGINE)
  noria_add_folders(model train serve)
endif()
if(NORIA_PYTHON)
  add_subdirectory(bindings)
  # What these modules were built from, which `noria launch` ships to the jobs that must build them again.
  install(DIRECTORY bindings cmake scripts src DESTINATION noria/_source USE_SOURCE_PERMISSIONS
          PATTERN ".*" EXCLUDE PATTERN "__pycache__" EXCLUDE)
  install(FILES CMakeLists.txt LICENSE README.md constraints.txt pyproject.toml DESTINATION noria/_source)
else()
  noria_install_package(${core_folders})
endif()
# Last, because Ninja starts in this order, and their small files keep every core busy to the end.
if(NORIA_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(NORIA_FUZZ)
  add_subdirectory(fuzz)
endif()
