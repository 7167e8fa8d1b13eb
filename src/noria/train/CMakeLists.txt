noria_library(train
  SOURCES full_policy.cpp loop.cpp lora_policy.cpp loss.cpp optimizer.cpp packing.cpp trainer.cpp
  LINKS noria_model noria_rollout noria_sync)
