noria_library(train
  SOURCES loop.cpp lora_policy.cpp loss.cpp optimizer.cpp packing.cpp trainer.cpp
  LINKS noria_model noria_rollout noria_sync)
