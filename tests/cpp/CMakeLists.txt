set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

function(noria_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE .)
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${arg_LINKS} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_BINARY_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

# The CUDA kernels on the host, under ASan and UBSan. This copy of the emulator replaces the library's.
if(NORIA_ENGINE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  set(cuda ${PROJECT_SOURCE_DIR}/src/noria/model/cuda)
  add_library(sanitized_emulator OBJECT ${cuda}/emulated.cpp ${cuda}/emulator.cpp)
  target_link_libraries(sanitized_emulator PRIVATE noria_base)
  target_compile_options(sanitized_emulator PRIVATE ${sanitize} -fno-strict-aliasing -O1 -g1)
  # The linter reads the library's copy.
  set_target_properties(sanitized_emulator PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  noria_test(kernels SOURCES kernels/cuda_kernels_test.cpp LINKS sanitized_emulator noria_model)
  target_link_options(kernels_test PRIVATE ${sanitize})
endif()

# These start no thread, so ThreadSanitizer has nothing to find in them.
set(single_threaded api balancer completion doctor episode inflight_limit inflight_sweep packing pacing pipeline policies
                    safetensors served_versions update_rules)
list(JOIN single_threaded "|" single_threaded)

# One program for each library, which it links alone. The small ones of the lowest layers come last.
get_property(libraries GLOBAL PROPERTY NORIA_LIBRARIES)
list(REVERSE libraries)
foreach(library ${libraries})
  string(REPLACE noria_ "" folder ${library})
  file(GLOB tests CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NORIA_SANITIZE STREQUAL thread)
    list(FILTER tests EXCLUDE REGEX "/(${single_threaded})_test.cpp$")
  endif()
  if(tests)
    noria_test(${folder} SOURCES ${tests} LINKS ${library})
  endif()
endforeach()

add_executable(list_versions ${PROJECT_SOURCE_DIR}/examples/cpp/list_versions.cpp)
target_link_libraries(list_versions PRIVATE noria_sync)
