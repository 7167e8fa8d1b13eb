# noria_library(NAME SOURCES ... [LINKS ...] [PRIVATE_LINKS ...]) defines noria_NAME from a folder of src/noria.
function(noria_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;LINKS;PRIVATE_LINKS" ${ARGN})
  add_library(noria_${name} STATIC ${arg_SOURCES})
  target_include_directories(noria_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_link_libraries(noria_${name} PUBLIC ${arg_LINKS} PRIVATE ${arg_PRIVATE_LINKS})
endfunction()

# These wait for disks and networks. -O2 would only make the first build slower.
set(folders_without_hot_loops metrics store sync resume run)

function(noria_add_folders)
  foreach(folder ${ARGN})
    add_subdirectory(src/noria/${folder})
    set_property(GLOBAL APPEND PROPERTY NORIA_LIBRARIES noria_${folder})
    if(folder IN_LIST folders_without_hot_loops)
      target_compile_options(noria_${folder} PRIVATE $<$<CONFIG:Release>:-O1>)
    elseif(NORIA_SANITIZE AND folder STREQUAL weights)
      # Unoptimised, the codec takes longer under its tests than it would to optimise.
      target_compile_options(noria_${folder} PRIVATE -O1)
    endif()
  endforeach()
endfunction()
