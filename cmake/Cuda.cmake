# The GPU's kernels, where there is an nvcc and torch has CUDA. Their runtime is linked in and opens the driver only when
# it is used, so the engine still loads on a machine without one.
set(NORIA_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(NORIA_CUDA_ARCHITECTURES "80;90" CACHE STRING "To compile for. Newer GPUs compile the last one's PTX themselves.")

function(noria_add_cuda target kernels)
  if(NOT NORIA_CUDA)
    return()
  endif()
  # The last place is where pip puts the dependency group `cuda`.
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda ${torch_folder}/../nvidia/cu13 PATH_SUFFIXES bin)
  if(NVCC)
    file(REAL_PATH ${NVCC} nvcc)
    cmake_path(GET nvcc PARENT_PATH nvcc_folder)
    find_library(CUDART cudart_static HINTS ${nvcc_folder}/.. PATH_SUFFIXES lib64 lib)
    find_path(CUDA_HEADERS cuda_runtime_api.h HINTS ${nvcc_folder}/../include)
    execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE release)
    string(REGEX REPLACE ".*release ([0-9]+\\.[0-9]+).*" "\\1" release "${release}")
  endif()
  if(NOT CUDART OR NOT CUDA_HEADERS OR release VERSION_LESS 12.3 OR NOT EXISTS ${torch_folder}/lib/libc10_cuda.so)
    set(reason "The CUDA kernels need nvcc 12.3 or later and a torch with CUDA")
    if(NOT NORIA_CUDA STREQUAL AUTO)
      message(FATAL_ERROR ${reason})
    endif()
    message(STATUS "${reason}, and are left out")
    return()
  endif()

  set(flags -std=c++20 -O2 -lineinfo -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC,-fvisibility=hidden
      -Xptxas=--warn-on-spills,--warn-on-local-memory-usage -I${PROJECT_SOURCE_DIR}/src)
  if(NORIA_TESTS)
    list(APPEND flags -Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  foreach(architecture ${NORIA_CUDA_ARCHITECTURES})
    list(APPEND flags -gencode arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  list(GET NORIA_CUDA_ARCHITECTURES -1 newest)
  # Not CMake's own CUDA language, which in Debian 12 knows no C++20.
  add_custom_command(
    OUTPUT kernels.o
    COMMAND ${NVCC} ${flags} -gencode arch=compute_${newest},code=compute_${newest} -MD -MF kernels.d
            -c ${CMAKE_CURRENT_SOURCE_DIR}/${kernels} -o ${CMAKE_CURRENT_BINARY_DIR}/kernels.o
    DEPENDS ${kernels}
    DEPFILE kernels.d)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
  target_link_libraries(${target} PRIVATE ${CUDART} ${CMAKE_DL_LIBS} rt)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_DEFINITIONS NORIA_CUDA COMPILE_OPTIONS -idirafter${CUDA_HEADERS})
endfunction()
