#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <optional>
#include <string>

// The names and meanings are TRL's. A described member gets the value of the config key that has its name.
namespace noria::run {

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
  // With "sft" the loss is the cross-entropy of the tokens, which have no sampler. The others share one loss.
  std::string objective = "grpo";
};
BOOST_DESCRIBE_STRUCT(LossOptions, (),
                      (temperature, epsilon, epsilon_high, loss_type, importance_sampling_level, beta,
                       use_bias_correction_kl, max_completion_length, objective))

struct OptimizerOptions {
  double learning_rate = 0;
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
BOOST_DESCRIBE_STRUCT(OptimizerOptions, (),
                      (learning_rate, adam_beta1, adam_beta2, adam_epsilon, weight_decay, max_grad_norm,
                       lr_scheduler_type, warmup_steps, max_steps))

// What is absent is chosen for each step, from its samples and the free memory.
struct MicroBatchOptions {
  // Tokens in one forward pass. A longer sample gets a pass of its own.
  std::optional<std::int64_t> token_budget{};
  std::optional<bool> gradient_checkpointing{};
  // For activations, in place of half the free memory.
  std::optional<double> activation_memory_gib{};
};
BOOST_DESCRIBE_STRUCT(MicroBatchOptions, (), (token_budget, gradient_checkpointing, activation_memory_gib))

}  // namespace noria::run
