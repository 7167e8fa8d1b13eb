noria_library(metrics SOURCES log.cpp LINKS noria_base PRIVATE_LINKS nlohmann_json::nlohmann_json)
