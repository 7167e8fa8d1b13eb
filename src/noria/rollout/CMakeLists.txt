noria_library(rollout
  SOURCES admission.cpp advantages.cpp attempts.cpp batch_metrics.cpp batcher.cpp completion.cpp evaluation.cpp
          fleet_load.cpp inflight_limit.cpp interval_metrics.cpp ledger.cpp lookahead.cpp options.cpp pipeline.cpp
          rollout.cpp scoring.cpp served_versions.cpp throughput_curve.cpp watchdog.cpp
  LINKS noria_metrics noria_net
  PRIVATE_LINKS nlohmann_json::nlohmann_json PkgConfig::xxhash)

# The tests are built without optimization, which is too slow for a sweep of many large fleets.
if(NORIA_TESTS)
  add_executable(inflight_sweep EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/cpp/rollout/inflight_sweep_test.cpp)
  target_include_directories(inflight_sweep PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(inflight_sweep PRIVATE noria_rollout GTest::gtest_main)
  set_target_properties(inflight_sweep PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
