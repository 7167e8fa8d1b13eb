# noria_library(NAME SOURCES ... [LINKS ...] [PRIVATE_LINKS ...]) defines noria_NAME from a folder of src/noria.
function(noria_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS;PRIVATE_LINKS" ${ARGN})
  add_library(noria_${name} STATIC ${arg_SOURCES})
  target_include_directories(noria_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_link_libraries(noria_${name} PUBLIC ${arg_LINKS} PRIVATE ${arg_PRIVATE_LINKS})
endfunction()

# These start no thread, so ThreadSanitizer has nothing to find in them.
set(single_threaded_tests
    "api|balancer|completion|doctor|episode|inflight_limit|inflight_sweep|packing|pacing|pipeline|policies|safetensors|update_rules|served_versions")

# Adds each folder's library and, from tests/cpp/FOLDER, one test program that links that library alone.
function(noria_add_folders)
  foreach(folder ${ARGN})
    if(NOT EXISTS ${PROJECT_SOURCE_DIR}/src/noria/${folder}/CMakeLists.txt)
      continue()
    endif()
    add_subdirectory(src/noria/${folder})
    set_property(GLOBAL APPEND PROPERTY NORIA_LIBRARIES noria_${folder})
    file(GLOB tests CONFIGURE_DEPENDS tests/cpp/${folder}/*.cpp)
    if(NORIA_SANITIZE STREQUAL thread)
      list(FILTER tests EXCLUDE REGEX "/(${single_threaded_tests})_test.cpp$")
    endif()
    if(NORIA_TESTS AND tests)
      add_executable(${folder}_test ${tests})
      target_include_directories(${folder}_test PRIVATE tests/cpp)
      target_compile_options(${folder}_test PRIVATE -O0)
      target_link_libraries(${folder}_test PRIVATE noria_${folder} GTest::gmock GTest::gtest_main)
      add_test(NAME ${folder} COMMAND ${folder}_test --gtest_brief=1)
      set_tests_properties(${folder} PROPERTIES TIMEOUT 600)
    endif()
  endforeach()
endfunction()
