#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen3_5_moe(ConfigFile file) {
  file.defaults(R"({"tie_word_embeddings": false})");
  Config config = text_half(file, qwen3_5_moe_text);
  config.tied_embeddings |= file.flag("tie_word_embeddings");
  return config;
}

}  // namespace noria::model
