set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -fno-semantic-interposition)

# Parsing the same headers for every file is most of the build, so each target compiles as one file.
option(CMAKE_UNITY_BUILD "OFF makes the first build slower, and the one after a small change faster" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# GCC takes each included source for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

find_program(CCACHE ccache)
if(CCACHE)
  # In its depend mode a miss costs no second run of the preprocessor.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1 ${CCACHE})
endif()

if(NORIA_SANITIZE)
  add_compile_options(-fsanitize=${NORIA_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${NORIA_SANITIZE})
endif()
