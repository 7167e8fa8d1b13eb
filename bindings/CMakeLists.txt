get_property(libraries GLOBAL PROPERTY NORIA_LIBRARIES)

function(noria_module name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  nanobind_add_module(_${name} NB_SUPPRESS_WARNINGS NOSTRIP ${sources})
  target_link_libraries(_${name} PRIVATE ${ARGN})
  # In a folder called noria, so that the stubs are made from the modules under their real names.
  set_target_properties(_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/noria)
  add_custom_command(
    OUTPUT _${name}.pyi
    COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/write_stub.py noria._${name} _${name}.pyi
    DEPENDS _core _${name} write_stub.py)
  add_custom_target(${name}_stub ALL DEPENDS _${name}.pyi)
  install(TARGETS _${name} LIBRARY DESTINATION noria)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_${name}.pyi DESTINATION noria)
endfunction()

if(NORIA_ENGINE)
  noria_module(engine ${libraries})
  # A file, because the module itself may not even load beside another torch.
  file(GENERATE OUTPUT _engine.torch CONTENT ${torch_release})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_engine.torch DESTINATION noria)
endif()
list(REMOVE_ITEM libraries noria_model noria_train noria_serve)
noria_module(core ${libraries})
