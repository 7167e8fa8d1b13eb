noria_library(router
  SOURCES balancer.cpp broadcast.cpp fleet.cpp forwarder.cpp prefix_index.cpp router.cpp routing_key.cpp
  LINKS noria_net
  PRIVATE_LINKS simdjson::simdjson PkgConfig::xxhash)
