#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <string>
#include <vector>

namespace noria::model {

// The names and meanings are PEFT's.
struct LoraOptions {
  std::int64_t r = 8;
  double lora_alpha = 16;
  // Endings of layer names, such as "q_proj" or "layers.3.mlp.up_proj". "all-linear" is every layer but the head.
  std::vector<std::string> target_modules = {"all-linear"};
  bool use_rslora = false;
};
BOOST_DESCRIBE_STRUCT(LoraOptions, (), (r, lora_alpha, target_modules, use_rslora))

}  // namespace noria::model
