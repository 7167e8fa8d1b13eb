noria_library(sync
  SOURCES adapter_publisher.cpp catalog.cpp follower.cpp manifest.cpp objects.cpp publisher_options.cpp run_writer.cpp
  LINKS noria_store noria_weights
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
