# Everything comes from the system's packages (scripts/system-packages.sh) or from the Python environment.
include(${CMAKE_CURRENT_LIST_DIR}/Libraries.cmake)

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
  file(STRINGS ${torch_folder}/version.py torch_release REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_release "${torch_release}")
  add_library(libtorch INTERFACE)
  # Searched last, because the wheel bundles its own release of fmt, which must not replace the system's.
  target_compile_options(libtorch INTERFACE -idirafter${torch_folder}/include)
  target_link_libraries(libtorch INTERFACE ${torch_folder}/lib/libtorch_cpu.so ${torch_folder}/lib/libc10.so)
endif()
