noria_library(weights
  SOURCES change_log.cpp checkpoint.cpp chunk_decoder.cpp chunk_encoder.cpp delta.cpp delta_files.cpp dtype.cpp hash.cpp
          box.cpp digest.cpp tiles.cpp
          patch.cpp replay.cpp rewrite.cpp safetensors_reader.cpp safetensors_writer.cpp scan_reference.cpp scan_simd.cpp
          tensor.cpp trl_delta.cpp weights.cpp
          chunk_table.cpp hash_lanes.cpp
  LINKS noria_base PkgConfig::hwy
  PRIVATE_LINKS nlohmann_json::nlohmann_json simdjson::simdjson PkgConfig::xxhash)
# It includes itself once for each instruction set.
set_source_files_properties(scan_simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# -O2 leaves its loop scalar.
set_source_files_properties(digest.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O3)
