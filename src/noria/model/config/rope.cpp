#include "noria/model/config/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace noria::model {
namespace {

// Turns `stretched` of the way to the frequency that a context `factor` times as long needs.
float blend(float frequency, float factor, float stretched) {
  return (1 - stretched) * frequency + stretched * frequency / factor;
}

void stretch_as_llama3(const ConfigFile& parameters, float context, Rope& rope) {
  const auto low = parameters.get<float>("low_freq_factor"), high = parameters.get<float>("high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const float turns = context * frequency / (2 * std::numbers::pi_v<float>);
    frequency =
        blend(frequency, parameters.get<float>("factor"), std::clamp((high - turns) / (high - low), 0.0F, 1.0F));
  }
}

void stretch_as_yarn(const ConfigFile& parameters, double context, double max_positions, Rope& rope) {
  // transformers takes a zero here for no value.
  const auto unless_zero = [&](const char* key, double fallback) {
    const double value = parameters.find<double>(key).value_or(0);
    return value != 0 ? value : fallback;
  };
  const double factor = parameters.find<double>("factor").value_or(max_positions / context);
  const auto growth = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double own = unless_zero("mscale", 0), all = unless_zero("mscale_all_dim", 0);
  rope.amplitude = static_cast<float>(parameters.find<double>("attention_factor")
                                          .value_or(own != 0 && all != 0 ? growth(own) / growth(all) : growth(1)));

  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(context / (turns * 2 * std::numbers::pi)) / std::log(parameters.get<double>("rope_theta"));
  };
  double low = pair_with(unless_zero("beta_fast", 32)), high = pair_with(unless_zero("beta_slow", 1));
  if (parameters.find<bool>("truncate").value_or(true)) low = std::floor(low), high = std::ceil(high);
  low = std::max(low, 0.0), high = std::min(high, 2 * pairs - 1);
  for (double pair = 0; float& frequency : rope.frequencies) {
    const double ramp = std::clamp((pair++ - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    frequency = blend(frequency, static_cast<float>(factor), static_cast<float>(ramp));
  }
}

}  // namespace

ConfigFile rope_parameters(const ConfigFile& file) {
  ConfigFile parameters = file.section(file.section("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (!parameters.has(key) && file.has(key)) parameters.set(key, file.get<double>(key));
  }
  // This one outranks the parameters' own.
  constexpr const char* kContext = "original_max_position_embeddings";
  if (file.has(kContext)) parameters.set(kContext, file.size(kContext));
  parameters.defaults(R"({"rope_theta": 10000})");
  return parameters;
}

// In fp32, as transformers computes them: at long positions the last bit of a frequency shows in the logits.
Rope rope_of(const ConfigFile& parameters, std::int64_t dim, std::int64_t max_positions) {
  if (dim < 2 || dim % 2 != 0) throw BadInput("the {} rotated dimensions of head_dim are not pairs", dim);
  const auto theta = parameters.get<float>("rope_theta");
  Rope rope;
  for (std::int64_t i = 0; i < dim; i += 2) {
    rope.frequencies.push_back(1 / std::pow(theta, static_cast<float>(i) / static_cast<float>(dim)));
  }
  const auto context = static_cast<float>(parameters.size("original_max_position_embeddings", max_positions));
  const std::string type =
      parameters.find<std::string>(parameters.has("rope_type") ? "rope_type" : "type").value_or("default");
  if (type == "linear") {
    for (float& frequency : rope.frequencies) frequency /= parameters.get<float>("factor");
  } else if (type == "llama3") {
    stretch_as_llama3(parameters, context, rope);
  } else if (type == "yarn") {
    stretch_as_yarn(parameters, context, static_cast<double>(max_positions), rope);
  } else if (type != "default") {
    // The frequencies of dynamic and longrope change with the length, so a token's keys would not stay valid.
    throw BadInput("rope_type \"{}\" is not supported, only default, linear, llama3 and yarn", type);
  }
  return rope;
}

}  // namespace noria::model
