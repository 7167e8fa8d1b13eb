noria_library(resume
  SOURCES checkpoint_writer.cpp checkpoints.cpp lease.cpp log_segments.cpp results.cpp state_parts.cpp
  LINKS noria_sync
  PRIVATE_LINKS nlohmann_json::nlohmann_json)
