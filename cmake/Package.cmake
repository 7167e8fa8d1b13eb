# Installs the torch-free folders as the CMake package Noria, with a target Noria::FOLDER for each.
include(GNUInstallDirs)

function(noria_install_package)
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Noria)
  foreach(folder ${ARGN})
    set_target_properties(noria_${folder} PROPERTIES EXPORT_NAME ${folder} INTERFACE_COMPILE_FEATURES cxx_std_20)
    install(TARGETS noria_${folder} EXPORT NoriaTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(DIRECTORY src/noria/${folder} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/noria FILES_MATCHING PATTERN "*.h")
  endforeach()
  install(EXPORT NoriaTargets NAMESPACE Noria:: DESTINATION ${package_folder})
  install(FILES cmake/Libraries.cmake cmake/NoriaConfig.cmake DESTINATION ${package_folder})
endfunction()
