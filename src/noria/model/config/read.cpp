#include <fmt/ranges.h>

#include <map>
#include <ranges>

#include "noria/base/files.h"
#include "noria/model/config/families.h"

namespace noria::model {
namespace {

ConfigFile parse_config_file(const std::filesystem::path& path) {
  return ConfigFile(nlohmann::json::parse(read_file(path), [](int depth, auto&&...) {
    constexpr int kDeepest = 64;
    if (depth > kDeepest) throw BadInput("it nests deeper than {} levels", kDeepest);
    return true;
  }));
}

Config describe(const ConfigFile& file) {
#define NORIA_NAME_FAMILY(name) {#name, families::name},
  static const std::map<std::string, Config (*)(ConfigFile)> known{NORIA_FOR_EACH_FAMILY(NORIA_NAME_FAMILY)};
#undef NORIA_NAME_FAMILY
  const auto type = file.get<std::string>("model_type");
  if (!known.contains(type)) {
    throw BadInput("model_type \"{}\" is not supported, only {}", type, fmt::join(std::views::keys(known), ", "));
  }
  for (const std::string& name :
       file.find<std::vector<std::string>>("architectures").value_or(std::vector<std::string>())) {
    if (!name.ends_with("ForCausalLM") && !name.ends_with("ForConditionalGeneration")) {
      throw BadInput("the architecture {} is not a causal language model", name);
    }
  }
  if (file.has("quantization_config") || file.section("text_config").has("quantization_config")) {
    throw BadInput("quantization_config is not supported");
  }
  return known.at(type)(file);
}

}  // namespace

Config read_config(const std::filesystem::path& folder) {
  auto path = folder / "config.json";
  try {
    Config config = describe(parse_config_file(path));
    path = folder / "generation_config.json";
    if (std::filesystem::exists(path)) add_eos_tokens(parse_config_file(path), config.eos_tokens);
    return config;
  } catch (const NotFound&) {
    throw BadInput("{} is not a model folder: it has no config.json", folder.string());
  } catch (const nlohmann::json::exception& error) {
    throw BadInput("{}: {}", path.string(), error.what());
  } catch (const BadInput& error) {
    throw BadInput("{}: {}", path.string(), error.what());
  }
}

}  // namespace noria::model
