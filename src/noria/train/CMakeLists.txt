noria_library(train
  SOURCES candidate_softmax.cpp full_policy.cpp lora_policy.cpp loss.cpp micro_batch_runner.cpp native_learner.cpp
          optimizer.cpp predictions.cpp ranks.cpp trainables.cpp
  LINKS noria_model noria_run)
