#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "noria/model/lora_options.h"
#include "noria/model/model_options.h"

// The names and meanings are TRL's.
namespace noria::train {

struct LossOptions {
  double temperature = 1;
  double epsilon = 0.2;
  // Absent: the same as epsilon.
  std::optional<double> epsilon_high;
  // "dapo", "grpo", "dr_grpo" or "cispo".
  std::string loss_type = "dapo";
  // "token" or "sequence".
  std::string importance_sampling_level = "token";
  double beta = 0;
  bool use_bias_correction_kl = true;
  // The length that dr_grpo divides by.
  std::int64_t max_completion_length = 1;
};

struct OptimizerOptions {
  double learning_rate = 1e-6;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double adam_epsilon = 1e-8;
  double weight_decay = 0;
  // 0 turns clipping off.
  double max_grad_norm = 1;
  // "constant", "linear" or "cosine", each after the warm-up.
  std::string lr_scheduler_type = "constant";
  std::int64_t warmup_steps = 0;
  std::int64_t max_steps = 1;
};

// What is absent is chosen for each step, from its samples and the free memory.
struct RowOptions {
  // Tokens in one forward pass. A longer sample gets a pass of its own.
  std::optional<std::int64_t> token_budget{};
  std::optional<bool> gradient_checkpointing{};
  // For activations, in place of half the free memory.
  std::optional<double> activation_memory_gib{};
};

struct TrainerOptions : RowOptions {
  model::ModelOptions model;
  // The Hub id or folder, as saved adapters and manifests name it.
  std::string model_name;
  // Absent: train every weight.
  std::optional<model::LoraOptions> lora;
  LossOptions loss;
  OptimizerOptions optimizer;
  std::uint64_t seed = 0;
};

}  // namespace noria::train
