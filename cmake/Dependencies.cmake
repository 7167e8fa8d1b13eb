# Everything comes from the system's packages (scripts/system-packages.sh) or from the Python environment.
find_package(Threads REQUIRED)
find_package(Boost 1.81 REQUIRED CONFIG)
find_package(CURL 7.88 REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(simdjson REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

if(NORIA_TESTS)
  find_package(GTest REQUIRED)
  find_package(benchmark REQUIRED)
  enable_testing()
endif()

if(NORIA_PYTHON OR NORIA_ENGINE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

function(noria_find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The Python package ${name} is not installed for ${Python_EXECUTABLE}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

if(NORIA_PYTHON)
  noria_find_python_package(nanobind nanobind_folder)
  find_package(nanobind REQUIRED CONFIG PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)
endif()

if(NORIA_ENGINE)
  # Torch's own CMake package demands a CUDA toolkit whenever the wheel has CUDA. The engine only calls ATen's
  # dispatcher, which finds the CUDA kernels at run time once Python has imported torch.
  noria_find_python_package(torch torch_folder)
  add_library(libtorch INTERFACE)
  # Searched last, because the wheel bundles its own release of fmt, which must not replace the system's.
  target_compile_options(libtorch INTERFACE -idirafter${torch_folder}/include)
  target_link_libraries(libtorch INTERFACE ${torch_folder}/lib/libtorch_cpu.so ${torch_folder}/lib/libc10.so)
endif()
