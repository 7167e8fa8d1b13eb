noria_library(rollout
  SOURCES advantages.cpp attempts.cpp batch_metrics.cpp completion.cpp evaluation.cpp lookahead.cpp options.cpp
          pipeline.cpp rollout.cpp served_versions.cpp watchdog.cpp
  LINKS noria_metrics noria_net
  PRIVATE_LINKS PkgConfig::xxhash)
