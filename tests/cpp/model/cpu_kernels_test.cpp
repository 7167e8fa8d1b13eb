#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "noria/base/parallel.h"
#include "noria/model/cpu/gemm.h"
#include "noria/model/cpu/rows.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

class EveryInstructionSet : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Multiples of 1/8 from -1 to 1: exact in every element type, and their products add exactly in any order.
  std::vector<float> eighths(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(static_cast<int>(random_() % 17) - 8) / 8;
    return values;
  }

  std::mt19937 random_{7};
};

std::vector<std::uint16_t> narrow(const std::vector<float>& values, Element element) {
  std::vector<std::uint16_t> bits;
  for (const float value : values) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t half = value == 0 ? 0 : (wide >> 16 & 0x8000) | (((wide & 0x7FFFFFFF) >> 13) - (112 << 10));
    bits.push_back(element == Element::kBF16 ? wide >> 16 : half);
  }
  return bits;
}

TEST_P(EveryInstructionSet, GemmIsExactForEveryLayoutTypeAndEdge) {
  set_thread_count(3);
  std::vector<std::array<int64_t, 3>> shapes = {
      {1, 1, 1}, {130, 50, 800}, {7, 1500, 790}, {33, 35, 1601}, {16, 64, 64}};
  for (int i = 0; i < 60; ++i)
    shapes.push_back({1 + int64_t(random_() % 70), 1 + int64_t(random_() % 70), 1 + int64_t(random_() % 40)});
  for (const auto [m, n, k] : shapes) {
    const std::vector<float> a = eighths(m * k), b = eighths(k * n), before = eighths(m * (n + 3));
    for (int form = 0; form < 4; ++form) {
      const auto element = static_cast<Element>(random_() % 3);
      const bool accumulate = random_() % 2 == 0;
      const std::vector<std::uint16_t> narrow_b = narrow(b, element);
      const void* b_data = element == Element::kF32 ? static_cast<const void*>(b.data()) : narrow_b.data();
      const Matrix left = form % 2 == 0 ? Matrix{a.data(), k, 1} : Matrix{a.data(), 1, m};
      const Matrix right = form / 2 == 0 ? Matrix{b_data, n, 1, element} : Matrix{b_data, 1, k, element};
      std::vector<float> expected = before, actual = before;
      for (int64_t i = 0; i < m * n; ++i) {
        const float* row = &a[i / n * left.row_stride];
        const float* column = &b[i % n * right.column_stride];
        float& sum = expected[i / n * (n + 3) + i % n];
        if (!accumulate) sum = 0;
        for (int64_t j = 0; j < k; ++j) sum += row[j * left.column_stride] * column[j * right.row_stride];
      }
      gemm(m, n, k, left, right, {actual.data(), n + 3, accumulate});
      ASSERT_TRUE(actual == expected) << m << "x" << n << "x" << k << " in form " << form;
    }
  }
}

TEST_P(EveryInstructionSet, SoftmaxKeepsAVocabularysSmallTerms) {
  std::vector<float> x(150'001, -9);
  x[5] = 0;
  x[6] = -1e30F;
  const double tail = std::exp(-18.0), total = 1 + 149'999 * tail;
  const SoftmaxStats stats = softmax(std::ssize(x), 2, x.data());
  EXPECT_NEAR(stats.log_normalizer, std::log(total), 2e-6);
  EXPECT_NEAR(stats.entropy, std::log(total) + 149'999 * tail * 18 / total, 1e-5);
  EXPECT_NEAR(x.back() / (tail / total), 1, 1e-5);
  EXPECT_EQ(x[6], 0);
}

TEST_P(EveryInstructionSet, RowKernelsMatchTheirFormulas) {
  constexpr int64_t kSize = 37;
  std::vector<float> x = eighths(kSize), out(kSize);
  const std::vector<float> w = eighths(kSize);
  rms_norm(kSize, x.data(), w.data(), 0.01F, out.data());
  const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kSize + 0.01);
  for (int64_t i = 0; i < kSize; ++i) EXPECT_NEAR(out[i], x[i] / rms * w[i], 1e-6);
  x[0] = -500;
  x[1] = 500;
  swiglu(kSize, x.data(), w.data(), out.data());
  for (int64_t i = 0; i < kSize; ++i) EXPECT_NEAR(out[i], x[i] / (1 + std::exp(-double{x[i]})) * w[i], 1e-6);
}

INSTANTIATE_TEST_SUITE_P(Cpu, EveryInstructionSet, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace noria::model::cpu
