noria_library(serve
  SOURCES adapter_table.cpp batch_sampler.cpp block_cache.cpp capacity.cpp completion.cpp completion_request.cpp
          control_routes.cpp engine.cpp generate_route.cpp logprobs.cpp native_runner.cpp replica.cpp sampler.cpp
          scheduler.cpp state_table.cpp status_routes.cpp text_stream.cpp
  LINKS noria_model noria_net noria_sync
  PRIVATE_LINKS nlohmann_json::nlohmann_json)

if(NORIA_TESTS)
  add_executable(decode_host EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/benchmarks/decode_host.cpp)
  target_link_libraries(decode_host PRIVATE noria_serve nlohmann_json::nlohmann_json)
  set_target_properties(decode_host PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
