noria_library(serve
  SOURCES adapter_table.cpp batch_sampler.cpp block_cache.cpp capacity.cpp completion.cpp completion_request.cpp
          control_routes.cpp engine.cpp generate_route.cpp logprobs.cpp native_runner.cpp replica.cpp sampler.cpp
          scheduler.cpp state_table.cpp status_routes.cpp text_stream.cpp
  LINKS noria_model noria_net noria_sync
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
