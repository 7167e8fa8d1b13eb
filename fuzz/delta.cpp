#include "fuzzer.h"
#include "noria/weights/replay.h"
#include "noria/weights/trl_delta.h"

// Reads a delta of any format, and applies it to the fixtures' base. Run it from the repository's root.
void noria::fuzz(Bytes input) {
  static const Safetensors base = Safetensors::open("tests/fixtures/delta/old.safetensors");
  static const Weights weights(base.tensors());
  const ByteSink discard = [](Bytes) {};
  const Safetensors file = Safetensors::parse(input, "input");
  if (TrlDelta::recognises(file)) {
    const TrlDelta delta(file);
    delta.check_fits(weights);
    for (std::size_t i = 0; i < weights.chunks().size(); ++i) delta.replay_chunk(weights, i, discard);
  } else {
    const Delta delta(file);
    delta.check_fits(weights);
    for (std::size_t i = 0; i < weights.chunks().size(); ++i) replay_chunk(weights, i, {&delta, 1}, discard);
  }
}
