noria_library(run
  SOURCES batch_queue.cpp group_words.cpp loop.cpp micro_batch_plan.cpp nudger.cpp packing.cpp reward_watch.cpp
          run_state.cpp sequences.cpp step_metrics.cpp trainer.cpp update_rules.cpp
  LINKS noria_net noria_resume noria_rollout noria_sync)
