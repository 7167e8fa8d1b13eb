noria_library(router
  SOURCES access.cpp adapters.cpp balancer.cpp broadcast.cpp exposition.cpp fields.cpp fleet.cpp forwarder.cpp
          intent.cpp prefix_index.cpp reports.cpp router.cpp routing_key.cpp
  LINKS noria_net Boost::headers
  PRIVATE_LINKS simdjson::simdjson PkgConfig::xxhash)
