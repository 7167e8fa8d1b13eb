#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen3(ConfigFile file) {
  file.defaults(R"({"head_dim": 128})");
  Config config = qwen2(file);
  for (LayerSpec& layer : config.layers) {
    auto& mixer = std::get<AttentionSpec>(layer.mixer.block);
    mixer = biased(mixer, file);
    mixer.qk_norm = true;
  }
  return config;
}

}  // namespace noria::model
