noria_library(sync
  SOURCES adapter_publisher.cpp catalog.cpp chain.cpp follower.cpp janitor.cpp manifest.cpp objects.cpp pruner.cpp
          pull.cpp run_writer.cpp scheduler.cpp verify.cpp weight_publisher.cpp
  LINKS noria_store noria_weights
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
