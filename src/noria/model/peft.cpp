#include "noria/model/peft.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using nlohmann::json;

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";

const std::string& file_named(const Files& files, const char* name) {
  if (!files.contains(name)) throw Corrupt("the adapter has no {}", name);
  return files.at(name);
}

LoraOptions parse_options(const std::string& text) {
  try {
    const json config = json::parse(text);
    if (config.value("peft_type", "LORA") != "LORA")
      throw BadInput("peft_type {} is not LORA", config["peft_type"].dump());
    if (config.value("bias", "none") != "none") throw BadInput("the adapter option bias is not supported");
    for (const char* key :
         {"use_dora", "use_qalora", "fan_in_fan_out", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern",
          "layer_replication", "trainable_token_indices", "target_parameters", "alora_invocation_tokens"}) {
      if (config.contains(key) && !config[key].empty() && config[key] != false) {
        throw BadInput("the adapter option {} is not supported", key);
      }
    }
    const json start = config.value("init_lora_weights", json());
    if (start.is_string() &&
        std::set<std::string>{"pissa", "olora", "corda", "loftq"}.contains(start.get<std::string>().substr(0, 5))) {
      throw BadInput("the adapter option init_lora_weights = {} changes the base weights", start.dump());
    }
    // The tensors that are present say which layers are adapted.
    return {config.at("r"), config.at("lora_alpha"), {}, config.value("use_rslora", false)};
  } catch (const json::exception& error) {
    throw Corrupt("{}: {}", kConfigFile, error.what());
  }
}

// Where transformers loads a multimodal model's text half alone, an adapter of the whole is cut to that half.
std::map<std::string, const TensorView*> by_module_name(const Safetensors& weights, const Config& config) {
  constexpr std::string_view kStart = "base_model.model.", kWhole = "base_model.model.model.language_model.";
  const bool half = config.module_prefix == "model." && !config.unused_prefixes.empty();
  std::map<std::string, const TensorView*> named;
  for (const TensorView& view : weights.tensors()) {
    const auto is_under = [&](const std::string& part) { return view.name.starts_with(std::string(kStart) + part); };
    if (half && std::ranges::any_of(config.unused_prefixes, is_under)) continue;
    const bool renamed = half && view.name.starts_with(kWhole);
    named[renamed ? fmt::format("{}model.{}", kStart, view.name.substr(kWhole.size())) : view.name] = &view;
  }
  return named;
}

// PEFT would find endings such as "up_proj" in a vision tower too, and take them for routed experts.
std::vector<std::string> target_modules(const Adapter& adapter, const Model& model) {
  if (model.config().module_prefix == "model." && model.inventory().route_width == 0) {
    return adapter.options.target_modules;
  }
  std::vector<std::string> names;
  for (const Linear& linear : model.linears()) {
    if (adapter.factors[linear.index]) names.push_back(linear.name);
  }
  return names;
}

}  // namespace

std::string peft_tensor_name(const Linear& linear, std::string_view factor) {
  return fmt::format("base_model.model.{}.lora_{}.weight", linear.name, factor);
}

Files to_peft(const Adapter& adapter, const Model& model, const std::string& base_model_name) {
  std::vector<at::Tensor> host;
  std::vector<TensorView> views;
  const auto add = [&](std::string name, const at::Tensor& tensor) {
    views.push_back(to_view(std::move(name), host.emplace_back(tensor.contiguous().cpu())));
  };
  for (const Linear& linear : model.linears()) {
    if (const auto& factors = adapter.factors[linear.index]) {
      add(peft_tensor_name(linear, "A"), factors->a.value);
      add(peft_tensor_name(linear, "B"), factors->b_transposed.value.t());
    }
  }
  const json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base_model_name},
      {"r", adapter.options.r},
      {"lora_alpha", adapter.options.lora_alpha},
      {"target_modules", target_modules(adapter, model)},
      {"use_rslora", adapter.options.use_rslora},
      {"lora_dropout", 0.0},
      {"bias", "none"},
      {"use_dora", false},
      {"fan_in_fan_out", false},
      {"modules_to_save", nullptr},
      {"inference_mode", true},
  };
  Files files{{kConfigFile, config.dump(2) + "\n"}};
  files[kWeightsFile] = serialize_safetensors(views, {{"format", "pt"}});
  return files;
}

Adapter from_peft(const Files& files, const Model& model) {
  Adapter adapter{parse_options(file_named(files, kConfigFile)),
                  std::vector<std::optional<LoraFactors>>(model.linears().size())};
  const Safetensors weights = Safetensors::parse(bytes_of(file_named(files, kWeightsFile)), kWeightsFile);
  std::map<std::string, const TensorView*> left = by_module_name(weights, model.config());
  const auto take = [&](const std::string& name, const Shape& shape) {
    if (!left.contains(name)) throw BadInput("the adapter lacks {}", name);
    const TensorView* view = left.extract(name).mapped();
    if (view->shape != shape) {
      throw BadInput("{} is {}, but this model and rank need [{}, {}]", name, view->describe(), shape[0], shape[1]);
    }
    return to_tensor(*view, model.device()).to(at::kFloat);
  };
  for (const Linear& linear : model.linears()) {
    const std::string a = peft_tensor_name(linear, "A");
    if (!left.contains(a)) continue;
    const at::Tensor& weight = linear.weight->value;
    LoraFactors& factors = adapter.factors[linear.index].emplace();
    factors.a.value = take(a, {adapter.options.r, weight.size(1)});
    factors.b_transposed.value =
        take(peft_tensor_name(linear, "B"), {weight.size(0), adapter.options.r}).t().contiguous();
    adapter.options.target_modules.push_back(linear.name);
    // PEFT stores the frozen head beside an adapted one.
    const std::string frozen = fmt::format("base_model.model.{}.base_layer.weight", linear.name);
    if (left.contains(frozen) &&
        !take(frozen, weight.sizes().vec()).cpu().equal(linear.weight->stored().to(at::kCPU, at::kFloat))) {
      throw BadInput("{} differs from this model's weight", frozen);
    }
  }
  if (!left.empty()) {
    throw BadInput("{} is not a LoRA factor of a linear layer of this model", left.begin()->second->name);
  }
  if (adapter.options.target_modules.empty()) throw BadInput("the adapter doesn't contain tensors");
  adapter.cast(model);
  return adapter;
}

void check_plain_lora(const Files& files, const Config& config) {
  parse_options(file_named(files, kConfigFile));
  const Safetensors weights = Safetensors::parse(bytes_of(file_named(files, kWeightsFile)), kWeightsFile);
  std::set<std::string> known{"base_model.model.lm_head.base_layer.weight"};
  for (const std::string& name : linear_names(config)) {
    known.insert({peft_tensor_name({name}, "A"), peft_tensor_name({name}, "B")});
  }
  for (const auto& [name, view] : by_module_name(weights, config)) {
    if (!known.contains(name)) throw BadInput("{} is not a LoRA factor of a linear layer of this model", view->name);
  }
}

Files read_peft_folder(const std::filesystem::path& folder) {
  Files files{{kConfigFile, read_file(folder / kConfigFile)}};
  try {
    files[kWeightsFile] = read_file(folder / kWeightsFile);
  } catch (const NotFound&) {
    throw Corrupt("{} doesn't contain tensors: there is no {}", folder.string(), kWeightsFile);
  }
  return files;
}

}  // namespace noria::model
