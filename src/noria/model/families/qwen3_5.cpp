#include "noria/model/config/families.h"

namespace noria::model {

Config families::qwen3_5(ConfigFile file) {
  file.defaults(R"({"tie_word_embeddings": false})");
  Config config = text_half(file, qwen3_5_text);
  config.tied_embeddings |= file.flag("tie_word_embeddings");
  return config;
}

}  // namespace noria::model
