noria_library(train
  SOURCES full_policy.cpp group_words.cpp loop.cpp lora_policy.cpp loss.cpp nudger.cpp optimizer.cpp
          packing.cpp predictions.cpp ranks.cpp row_plan.cpp row_runner.cpp sequences.cpp step_metrics.cpp tenure.cpp
          trainables.cpp trainer.cpp
  LINKS noria_model noria_net noria_resume noria_rollout noria_sync)
