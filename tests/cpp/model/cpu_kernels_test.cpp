#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "noria/base/parallel.h"
#include "noria/model/cpu/attention.h"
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
  std::vector<std::array<int64_t, 3>> shapes = {{1, 1, 1},      {130, 50, 800}, {7, 1500, 790},  {33, 35, 1601},
                                                {16, 64, 64},   {32, 100, 900}, {41, 70, 200},   {60, 130, 130},
                                                {260, 230, 70}, {50, 30, 3300}, {140, 70, 2048}, {8, 90, 578}};
  for (int i = 0; i < 60; ++i)
    shapes.push_back({1 + int64_t(random_() % 70), 1 + int64_t(random_() % 70), 1 + int64_t(random_() % 40)});
  for (const auto [m, n, k] : shapes) {
    const std::vector<float> a = eighths(m * k), b = eighths(k * n), before = eighths(m * (n + 3));
    for (int form = 0; form < 8; ++form) {
      const bool paired = form >= 4;
      if (paired && (form % 2 != 0 || k % 2 != 0 || !has_bf16_products())) continue;
      const auto element = paired ? Element::kBF16 : static_cast<Element>(random_() % 3);
      const bool accumulate = random_() % 2 == 0;
      const std::vector<std::uint16_t> narrow_a = narrow(a, element), narrow_b = narrow(b, element);
      const void* b_data = element == Element::kF32 ? static_cast<const void*>(b.data()) : narrow_b.data();
      Matrix left = form % 2 == 0 ? Matrix{a.data(), k, 1} : Matrix{a.data(), 1, m};
      if (paired) left = {narrow_a.data(), k, 1, element};
      const Matrix right = form % 4 < 2 ? Matrix{b_data, n, 1, element} : Matrix{b_data, 1, k, element};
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
      actual = before;
      const std::array terms{Term{m, k, left, right}};
      gemm(std::array{Sum{n, {actual.data(), n + 3, accumulate}, terms}});
      ASSERT_TRUE(actual == expected) << m << "x" << n << "x" << k << " in form " << form << " on threads";
    }
  }
}

TEST(Bf16, RoundsToTheNearestAndTiesToEven) {
  if (!has_bf16_products()) GTEST_SKIP() << "this CPU lacks AVX512-BF16";
  const std::array<std::pair<std::uint32_t, std::uint16_t>, 6> cases{{{0x3F807FFF, 0x3F80},
                                                                      {0x3F808000, 0x3F80},
                                                                      {0x3F818000, 0x3F82},
                                                                      {0xBF808001, 0xBF81},
                                                                      {0x7F800000, 0x7F80},
                                                                      {0x7FFFFFFF, 0x7FFF}}};
  std::vector<float> values(22);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::bit_cast<float>(cases[i % 6].first);
  std::vector<std::uint16_t> rounded(values.size() + 1, 7);
  round_to_bf16(std::ssize(values), values.data(), rounded.data());
  for (std::size_t i = 0; i < values.size(); ++i) EXPECT_EQ(rounded[i], cases[i % 6].second) << i;
  EXPECT_EQ(rounded.back(), 7);
}

TEST_P(EveryInstructionSet, SumsAddEachTermToItsOwnRows) {
  set_thread_count(3);
  constexpr int64_t kColumns = 200, kDepth = 140, kRank = 3;
  const std::vector<float> weights = eighths(kColumns * kDepth), up = eighths(kRank * kColumns);
  const Matrix weight{weights.data(), 1, kDepth};
  std::vector<float> x(400 * kDepth);
  for (const int64_t rows : {40, 40, 3, 400}) {
    // The same memory with other values, which a packed copy from the last call must not stand in for.
    std::ranges::copy(eighths(rows * kDepth), x.begin());
    const int64_t first = rows / 3, count = rows / 2;
    const std::vector<float> low = eighths(count * kRank);
    std::vector<float> plain(rows * kColumns), adapted(rows * kColumns), expected(rows * kColumns);
    const std::array terms{Term{rows, kDepth, {x.data(), kDepth, 1}, weight},
                           Term{count, kRank, {low.data(), kRank, 1}, {up.data(), kColumns, 1}, first}};
    gemm(std::array{Sum{kColumns, {plain.data(), kColumns}, std::span(terms).first(1)},
                    Sum{kColumns, {adapted.data(), kColumns}, terms}});
    gemm(rows, kColumns, kDepth, terms[0].a, weight, {expected.data(), kColumns});
    ASSERT_TRUE(plain == expected) << rows;
    gemm(count, kColumns, kRank, terms[1].a, terms[1].b, {&expected[first * kColumns], kColumns, true});
    ASSERT_TRUE(adapted == expected) << rows;
  }
}

// Each query alone, in fp64.
struct PlainAttention {
  std::vector<double> out, d_q, d_k, d_v;

  PlainAttention(const Attention& in, std::span<const AttentionSpan> spans, int64_t window,
                 std::span<const float> d_out)
      : out(d_out.size()), d_q(out), d_k(in.slots * in.slot_stride), d_v(d_k) {
    for (const AttentionSpan& span : spans) {
      for (int64_t row = 0; row < span.queries * in.heads; ++row) {
        const int64_t length = span.context() + row / in.heads + 1;
        const auto seen = std::span(span.slots).first(length).last(window > 0 ? std::min(window, length) : length);
        add_query(in, span.first_query * in.heads + row, seen, d_out.data());
      }
    }
  }

  void add_query(const Attention& in, int64_t head, std::span<const int64_t> slots, const float* d_out) {
    const int64_t dim = in.head_dim, at = head * dim;
    const auto place = [&](int64_t slot) {
      return slot * in.slot_stride + head % in.heads / (in.heads / in.kv_heads) * dim;
    };
    const auto dot = [&](const float* a, const auto* b) { return std::inner_product(a, a + dim, b, 0.0); };
    const auto term = [&](int64_t slot) { return std::exp(in.scale * dot(in.queries + at, in.keys + place(slot))); };
    const double total = std::transform_reduce(slots.begin(), slots.end(), 0.0, std::plus(), term);
    for (const int64_t slot : slots) {
      const double weight = term(slot) / total;
      for (int64_t i = 0; i < dim; ++i) out[at + i] += weight * in.values[place(slot) + i];
    }
    for (const int64_t slot : slots) {
      const int64_t key = place(slot);
      const double weight = term(slot) / total;
      const double d_score = in.scale * weight * (dot(d_out + at, in.values + key) - dot(d_out + at, &out[at]));
      for (int64_t i = 0; i < dim; ++i) {
        d_q[at + i] += d_score * in.keys[key + i];
        d_k[key + i] += d_score * in.queries[at + i];
        d_v[key + i] += weight * d_out[at + i];
      }
    }
  }
};

void expect_near(const std::vector<float>& actual, const std::vector<double>& expected, double tolerance) {
  for (std::size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(actual[i], expected[i], tolerance) << "at " << i;
}

TEST_P(EveryInstructionSet, AttentionOverSharedPrefixesEqualsEachSequenceAlone) {
  constexpr int64_t kKvHeads = 2;
  std::vector<AttentionSpan> spans;
  int64_t queries = 0, slots = 0;
  for (int i = 0; i < 50; ++i) {
    AttentionSpan span{queries, i == 0 ? 150 : i % 10 == 0 ? 1 + int64_t(random_() % 70) : 1, {}};
    if (i > 0) span.slots = spans[random_() % i].slots;
    span.slots.resize(std::min<std::size_t>(span.slots.size(), 32 * (random_() % 5)));
    for (int64_t own = span.queries + int64_t(random_() % 20); own > 0; --own) span.slots.push_back(slots++);
    queries += spans.emplace_back(span).queries;
  }
  for (const auto [group, dim, window] : {std::array<int64_t, 3>{3, 22, 0}, {1, 75, 101}, {4, 3, 1}, {7, 16, 33}}) {
    const int64_t heads = group * kKvHeads, size = queries * heads * dim;
    const std::vector<float> q = eighths(size), d_out = eighths(size), k = eighths(slots * kKvHeads * dim),
                             v = eighths(std::ssize(k));
    std::vector<float> out(size), log_totals(queries * heads), d_q(size), d_k(k.size()), d_v(k.size());
    Attention in{{}, slots, heads, kKvHeads, dim, q.data(), k.data(), v.data()};
    const PlainAttention plain(in, spans, window, d_out);
    for (const bool decoding : {true, false}) {
      const std::vector<Bundle> bundles = plan_attention(spans, decoding, window);
      in.bundles = bundles;
      attend(in, out.data(), log_totals.data());
      expect_near(out, plain.out, 1e-6);
      if (decoding) continue;
      attend_backward(in, out.data(), log_totals.data(), d_out.data(), {d_q.data(), d_k.data(), d_v.data()});
      expect_near(d_q, plain.d_q, 1e-5);
      expect_near(d_k, plain.d_k, 1e-5);
      expect_near(d_v, plain.d_v, 1e-5);
    }
  }
}

TEST(AttentionPlan, ReadsEachGroupsPromptOnceDespiteACommonSystemPrompt) {
  std::vector<AttentionSpan> spans;
  for (int64_t i = 0; i < 24; ++i) {
    std::vector<int64_t> slots(100 + 40 + 5);
    std::iota(slots.begin(), slots.begin() + 100, 0);
    std::iota(slots.begin() + 100, slots.end() - 5, 1000 * (1 + i % 3));
    std::iota(slots.end() - 5, slots.end(), 10'000 + 10 * i);
    spans.push_back({i, 1, slots});
  }
  const std::vector<Bundle> bundles = plan_attention(spans, true);
  ASSERT_EQ(bundles.size(), 3);
  for (const Bundle& bundle : bundles) {
    EXPECT_EQ(bundle.shared.size(), 140);
    EXPECT_EQ(bundle.members.size(), 8);
  }
}

TEST_P(EveryInstructionSet, ExponentialsAreGoodToRounding) {
  std::vector<float> x(4096);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = -59.0F * static_cast<float>(i) / 4096;
  std::vector<float> weights = x;
  weights.resize(x.size() + kPadding);
  float top = kNoTop, total = 0;
  weigh_row(4096, weights.data(), top, total);
  for (std::size_t i = 0; i < x.size(); ++i) ASSERT_NEAR(weights[i] / weights[0] / std::exp(double{x[i]}), 1, 4e-7);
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
  glu(Activation::kSilu, kSize, x.data(), w.data(), out.data());
  for (int64_t i = 0; i < kSize; ++i) EXPECT_NEAR(out[i], x[i] / (1 + std::exp(-double{x[i]})) * w[i], 1e-6);
}

INSTANTIATE_TEST_SUITE_P(Cpu, EveryInstructionSet, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace noria::model::cpu
