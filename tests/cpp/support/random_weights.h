#pragma once

#include <bit>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "noria/weights/weights.h"

namespace noria::testing {

// Tensors that own their bytes. bf16 ones are normally distributed, and the others are random bytes.
class RandomWeights {
 public:
  RandomWeights(std::vector<TensorSpec> specs, unsigned seed) : specs_(std::move(specs)), random_(seed) {
    for (const TensorSpec& spec : specs_) {
      std::string& data = data_.emplace_back(spec.byte_size().value(), '\0');
      for (char& byte : data) byte = static_cast<char>(random_());
      if (spec.dtype != Dtype::kBF16) continue;
      std::normal_distribution<float> normal(0, 0.02F);
      for (std::size_t i = 0; i < data.size(); i += 2) {
        const std::uint16_t word = std::bit_cast<std::uint32_t>(normal(random_)) >> 16;
        std::memcpy(&data[i], &word, 2);
      }
    }
  }

  // Moves a byte of about this share of the 16-bit words, and the first and last byte of every tensor.
  void perturb(double density) {
    std::geometric_distribution<std::size_t> gap(density);
    for (std::string& data : data_) {
      if (data.empty()) continue;
      for (std::size_t i = 2 + 2 * gap(random_); i + 1 < data.size(); i += 2 + 2 * gap(random_)) {
        data[i] = static_cast<char>(data[i] + (random_() % 2 == 0 ? 1 : -1) * (random_() % 8 == 0 ? 5 : 1));
      }
      data.front() ^= 1;
      data.back() ^= 2;
    }
  }

  std::vector<MutableTensorView> views() {
    std::vector<MutableTensorView> tensors(specs_.size());
    for (std::size_t i = 0; i < specs_.size(); ++i)
      tensors[i] = {specs_[i], std::as_writable_bytes(std::span(data_[i]))};
    return tensors;
  }
  LiveWeights live() { return LiveWeights(views()); }
  std::string& operator[](std::size_t tensor) { return data_[tensor]; }
  std::size_t size() const { return data_.size(); }
  bool operator==(const RandomWeights& other) const { return data_ == other.data_; }

 private:
  std::vector<TensorSpec> specs_;
  std::vector<std::string> data_;
  std::mt19937 random_;
};

}  // namespace noria::testing
