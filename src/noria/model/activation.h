#pragma once

namespace noria::model {

// What a gate goes through before it multiplies. The GELU is the one with tanh.
enum class Activation { kSilu, kGelu, kSigmoid };

}  // namespace noria::model
