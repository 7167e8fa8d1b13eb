#include "noria/weights/safetensors.h"

#include "fuzzer.h"
#include "noria/weights/weights.h"

// Whatever is accepted can be written and read again.
void noria::fuzz(Bytes input) {
  const Safetensors file = Safetensors::parse(input, "input");
  const std::string written = serialize_safetensors(file.tensors(), file.metadata());
  require(Weights(Safetensors::parse(bytes_of(written), "written").tensors()).hash() == Weights(file.tensors()).hash());
}
