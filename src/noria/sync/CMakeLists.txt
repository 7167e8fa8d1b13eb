noria_library(sync
  SOURCES adapter_publisher.cpp catalog.cpp chain.cpp follower.cpp holding.cpp janitor.cpp manifest.cpp objects.cpp
          part_collector.cpp pruner.cpp pull.cpp route.cpp run_writer.cpp scheduler.cpp shard_follower.cpp
          shard_layout.cpp shard_publisher.cpp verify.cpp weight_publisher.cpp
  LINKS noria_store noria_weights
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
