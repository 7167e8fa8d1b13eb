noria_library(metrics
  SOURCES advice.cpp bottleneck.cpp comparison.cpp diagnosis.cpp evidence.cpp figures.cpp history.cpp log.cpp
  LINKS noria_base
  PRIVATE_LINKS Boost::headers nlohmann_json::nlohmann_json)
