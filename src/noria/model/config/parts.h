#pragma once

#include "noria/model/config/config.h"
#include "noria/model/config/file.h"

// What the files of families/ are made of. Each reads the keys that most families have.
namespace noria::model {

// With no layers yet.
Config decoder(const ConfigFile& file);
std::int64_t layer_count(const ConfigFile& file);

// Over all earlier tokens and without biases. `rope` replaces the file's own parameters. Only with `partial` may they
// leave some of a head unrotated.
AttentionSpec attention(const ConfigFile& file, const std::optional<ConfigFile>& rope = {}, bool partial = false);
// With the biases that attention_bias asks for.
AttentionSpec biased(AttentionSpec spec, const ConfigFile& file);
MlpSpec mlp(const ConfigFile& file, const char* width = "intermediate_size", const char* activation = "hidden_act");
// `count` is the key for how many there are.
ExpertsSpec experts(const ConfigFile& file, const char* count, const char* width);

// With Llama's names.
LayerSpec layer(const AttentionSpec& attention, const decltype(StepSpec::block)& feed_forward);

// Whether layer_types gives this layer that type rather than full_attention. Absent without that key.
std::optional<bool> has_layer_type(const ConfigFile& file, std::int64_t layer, const std::string& type);
// AttentionSpec::window for a layer, which `slides` unless layer_types says otherwise.
std::int64_t window(const ConfigFile& file, std::int64_t layer, bool slides);

void add_eos_tokens(const ConfigFile& file, Tokens& tokens);

// The text half of a multimodal model, with the vision tower left out.
Config text_half(const ConfigFile& file, Config (*family)(ConfigFile));

}  // namespace noria::model
