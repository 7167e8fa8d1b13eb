#include "noria/weights/digest.h"

#include <gtest/gtest.h>

#include <set>

#include "support/random_weights.h"

namespace noria::testing {
namespace {

std::string digest_of(const TensorView& tensor) {
  return Digest::of(tensor, Shape(tensor.shape.size()), tensor.shape).hash().hex();
}

TEST(Digest, BoxesAddUpToTheWhole) {
  const Shape shape = {3, 5, 2500};
  for (const Dtype dtype : {Dtype::kF8E4M3, Dtype::kBF16, Dtype::kF32}) {
    RandomWeights weights({{"w", dtype, shape}}, 1);
    const TensorView whole = read_only(weights.views())[0];
    Digest sum;
    for (const Box& box : {Box{{0, 0, 0}, {1, 5, 2500}}, Box{{1, 0, 0}, {2, 2, 2500}}, Box{{1, 2, 0}, {2, 3, 1027}},
                           Box{{1, 2, 1027}, {2, 3, 1473}}}) {
      const Strides strides(Box::whole(shape), box, dtype_bits(dtype) / 8);
      std::vector<std::byte> values(strides.bytes());
      strides.read(whole.data, 0, values);
      sum += Digest::of({{"w", dtype, box.size}, values}, box.offset, shape);
    }
    EXPECT_EQ(sum.hash().hex(), digest_of(whole));
  }
}

// The changes that a linear hash is likeliest to miss.
TEST(Digest, FlippedSignsAndSwappedRowsAndColumnsAllShow) {
  RandomWeights weights({{"w", Dtype::kBF16, {4, 2048}}}, 1);
  const TensorView tensor = read_only(weights.views())[0];
  std::string& data = weights[0];
  std::set<std::string> seen = {digest_of(tensor), digest_of({{"v", tensor.dtype, tensor.shape}, tensor.data})};
  for (std::size_t word = 0; word < 4096; ++word) {
    data[2 * word + 1] ^= '\x80';
    seen.insert(digest_of(tensor));
  }
  for (const std::ptrdiff_t bytes : {2, 2048, 4096}) {
    std::swap_ranges(data.begin(), data.begin() + bytes, data.begin() + bytes);
    seen.insert(digest_of(tensor));
  }
  EXPECT_EQ(seen.size(), 2 + 4096 + 3);
}

}  // namespace
}  // namespace noria::testing
