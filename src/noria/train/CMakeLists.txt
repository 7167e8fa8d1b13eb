noria_library(train
  SOURCES full_policy.cpp loop.cpp lora_policy.cpp loss.cpp nudger.cpp optimizer.cpp packing.cpp step_metrics.cpp
          tenure.cpp trainer.cpp
  LINKS noria_model noria_net noria_resume noria_rollout noria_sync)
