#include "noria/model/config/families.h"

namespace noria::model {

// What transformers calls a Mistral that has layer_types.
Config families::ministral(ConfigFile file) { return mistral(std::move(file)); }

}  // namespace noria::model
