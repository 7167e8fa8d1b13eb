#include "noria/model/config/families.h"

namespace noria::model {

// transformers loads the whole model, whose head follows the outer config and has no cap.
Config families::gemma3(ConfigFile file) {
  file.defaults(R"({"tie_word_embeddings": true})");
  Config config = text_half(file, gemma3_text);
  config.module_prefix = "model.language_model.";
  config.tied_embeddings = file.flag("tie_word_embeddings");
  config.logit_cap.reset();
  return config;
}

}  // namespace noria::model
