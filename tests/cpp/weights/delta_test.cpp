#include "noria/weights/delta.h"

#include <hwy/targets.h>
#include <sys/mman.h>

#include <cmath>
#include <numeric>

#include "noria/base/error.h"
#include "noria/weights/chunk_decoder.h"
#include "noria/weights/patch.h"
#include "support/random_weights.h"
#include "support/throws.h"

namespace noria {
namespace {

using testing::Fails;
using testing::RandomWeights;

Patch stage(const LiveWeights& live, const Delta& delta) {
  return Patch::stage(live, live, {&delta, 1}, delta.header().result_hash);
}

// Returns the delta, having checked that it turns one into the other.
Delta round_trip(RandomWeights before, RandomWeights& after) {
  const LiveWeights live = before.live();
  Delta delta = Delta::between(live, after.live());
  EXPECT_EQ(delta.header().base_hash, live.hash());
  EXPECT_EQ(delta.header().result_hash, after.live().hash());
  Patch patch = stage(live, delta);
  EXPECT_EQ(live.hash(), delta.header().base_hash);
  EXPECT_EQ(patch.changed(), delta.header().changed);
  patch.commit();
  EXPECT_TRUE(before == after);
  return delta;
}

Delta parse(const std::string& file) { return Delta(Safetensors::parse(bytes_of(file), "the.delta")); }

std::vector<TensorSpec> every_dtype() {
  std::vector<TensorSpec> specs;
  for (int i = 0; i <= static_cast<int>(Dtype::kU64); ++i) {
    const auto dtype = static_cast<Dtype>(i);
    const std::string name(dtype_name(dtype));
    specs.push_back({name, dtype, {4, 2503}});
    specs.push_back({name + " empty", dtype, {3, 0}});
    if (dtype_bits(dtype) >= 8) specs.push_back({name + " scalar", dtype, {}});
  }
  return specs;
}

TEST(Delta, EveryDtypeRoundTripsAndEveryTargetMatchesTheReference) {
  RandomWeights before(every_dtype(), 1);
  for (const double density : {1e-4, 0.01, 0.3, 0.999}) {
    RandomWeights after = before;
    after.perturb(density);
    std::string reference_file;
    std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
    // As on a real CPU, each comes with the lesser ones. AVX-512 uses the AVX2 kernels.
    std::int64_t supported = 0;
    for (auto target = targets.rbegin(); target != targets.rend(); ++target) {
      SCOPED_TRACE(hwy::TargetName(*target));
      hwy::SetSupportedTargetsForTest(supported |= *target);
      const std::string file(text_of(round_trip(before, after).bytes()));
      ASSERT_EQ(&scan_kernels() == &reference::kKernels, reference_file.empty());
      if (reference_file.empty()) reference_file = file;
      EXPECT_TRUE(file == reference_file) << density;
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(Delta, EveryLengthRoundTrips) {
  std::vector<TensorSpec> specs;
  for (const std::int64_t around : {0, 200, 1024 - 35, 4096 - 35, 8192 - 35, 8192 + 200, 9216 - 35}) {
    for (std::int64_t size = around; size < around + 140; ++size) {
      specs.push_back({fmt::format("a{}", size), Dtype::kBF16, {size}});
      specs.push_back({fmt::format("b{}", size), Dtype::kF8E4M3, {size}});
    }
  }
  specs.push_back({"two chunks and a word", Dtype::kBF16, {kChunkBytes + 1}});
  const RandomWeights before(specs, 2);
  RandomWeights after = before;
  after.perturb(0.05);
  round_trip(before, after);
}

// NaN payloads, infinities, subnormals and both zeros, as old values and as new ones.
TEST(Delta, EveryBitPatternIsCodedExactly) {
  constexpr std::int64_t kSpacing = 4;
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kF16, Dtype::kF8E5M2}) {
    const RandomWeights start({{"w", dtype, {65536 * kSpacing * 16 / static_cast<std::int64_t>(dtype_bits(dtype))}}},
                              3);
    for (const unsigned step : {1U, 0xffffU, 0x8000U, 0x7f81U}) {
      RandomWeights before = start;
      RandomWeights after = start;
      for (unsigned word = 0; word < 65536; ++word) {
        store_word<std::uint16_t>(before.views()[0].data, word * kSpacing, word);
        store_word<std::uint16_t>(after.views()[0].data, word * kSpacing, word + step);
      }
      EXPECT_LT(round_trip(before, after).chunks()[0].payload.size(), after[0].size()) << "stored, not coded";
    }
  }
}

TEST(Delta, UnchangedAndUnrelatedWeightsCostLittleMoreThanTheyMust) {
  RandomWeights before({{"w", Dtype::kF16, {300'000}}}, 4);
  EXPECT_LT(round_trip(before, before).bytes().size(), 512);
  RandomWeights unrelated({{"w", Dtype::kF16, {300'000}}}, 5);
  EXPECT_LT(round_trip(before, unrelated).bytes().size(), 600'000 + 512);
  RandomWeights nothing({}, 0);
  round_trip(nothing, nothing);
}

// What no code can beat that knows each old exponent, and pays for a step's octave, its lower bits and its sign.
double entropy_bits(Bytes before, Bytes after) {
  std::array<std::array<double, 17>, 256> counts{};
  for (std::size_t i = 0; i < before.size() / 2; ++i) {
    const auto from = load_word<std::uint16_t>(before, i);
    const unsigned step = std::abs(static_cast<std::int16_t>(load_word<std::uint16_t>(after, i) - from));
    ++counts[from >> 7 & 255][std::bit_width(step)];
  }
  double bits = 0;
  for (const auto& by_width : counts) {
    const double total = std::reduce(by_width.begin(), by_width.end());
    for (std::size_t width = 0; width < by_width.size(); ++width) {
      if (by_width[width] > 0) bits += by_width[width] * (std::log2(total / by_width[width]) + width);
    }
  }
  return bits;
}

TEST(Delta, ComesWithinTwoPercentOfTheEntropy) {
  RandomWeights before({{"w", Dtype::kBF16, {kChunkBytes / 2}}}, 6);
  RandomWeights after = before;
  // An optimizer step of the same size for every weight, on fp32 masters that lie anywhere between two bf16 values.
  std::mt19937 random(6);
  std::normal_distribution<float> step(0, 2.4e-7F);
  const MutableBytes words = after.views()[0].data;
  for (std::size_t i = 0; i < words.size() / 2; ++i) {
    const auto master = std::bit_cast<float>(std::uint32_t{load_word<std::uint16_t>(words, i)} << 16 |
                                             static_cast<std::uint16_t>(random()));
    store_word<std::uint16_t>(words, i, std::bit_cast<std::uint32_t>(master + step(random)) >> 16);
  }
  const Delta delta = round_trip(before, after);
  EXPECT_NEAR(delta.header().density(), 0.01, 0.001);
  EXPECT_LE(8.0 * delta.chunks()[0].payload.size(), 1.02 * entropy_bits(bytes_of(before[0]), words));
}

// Early in a run, only the smallest weights have left their first value. Shards of a tensor are small chunks.
TEST(Delta, WordsThatNeverChangeAndSmallChunksCostLittle) {
  for (const auto& [words, most_extra_bits] : {std::pair{kChunkBytes / 2, 240.0}, {kChunkBytes / 64, 100.0}}) {
    RandomWeights before({{"w", Dtype::kBF16, {static_cast<std::int64_t>(words)}}}, 6);
    RandomWeights after = before;
    std::mt19937 random(6);
    std::normal_distribution<float> weight(0, 0.15F);
    std::normal_distribution<float> step(0, 3e-7F);
    for (std::size_t i = 0; i < words; ++i) {
      const auto master = std::bit_cast<std::uint32_t>(weight(random));
      const float moved =
          std::bit_cast<float>(master) + (std::abs(std::bit_cast<float>(master)) < 0.01F) * step(random);
      store_word<std::uint16_t>(before.views()[0].data, i, master >> 16);
      store_word<std::uint16_t>(after.views()[0].data, i, std::bit_cast<std::uint32_t>(moved) >> 16);
    }
    const double bits = 8.0 * round_trip(before, after).chunks()[0].payload.size();
    EXPECT_LE(bits - entropy_bits(bytes_of(before[0]), bytes_of(after[0])), most_extra_bits) << words;
  }
}

TEST(Delta, ReachesPast2To31Elements) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "the sanitizer would keep real memory for every page that is read";
#endif
  constexpr std::size_t kSize = (std::size_t{1} << 31) + 1000;
  const auto zero_pages = [] {
    void* pages = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(pages, kSize, MADV_HUGEPAGE);
    return std::shared_ptr<std::byte[]>(static_cast<std::byte*>(pages), [](void* mapped) { munmap(mapped, kSize); });
  };
  const auto before = zero_pages();
  const auto after = zero_pages();
  const TensorSpec spec = {"w", Dtype::kF8E4M3, {kSize}};
  const std::vector<std::int64_t> positions = {0, INT32_MAX, kSize - 1000, kSize - 1};
  for (const std::int64_t position : positions) after[position] = std::byte{7};
  const LiveWeights live(std::vector<MutableTensorView>{{spec, {before.get(), kSize}}});
  const Delta delta = Delta::between(live, Weights(std::vector<TensorView>{{spec, {after.get(), kSize}}}));
  EXPECT_EQ(delta.header().changed, 4);
  Patch patch = stage(live, delta);
  EXPECT_THAT(*patch.positions(spec), ::testing::IsSupersetOf(positions));
  patch.commit();
  for (const std::int64_t position : positions) EXPECT_EQ(before[position], std::byte{7});
}

TEST(Delta, ManyDeltasReplayInOnePassFromAnotherCopy) {
  RandomWeights anchor(every_dtype(), 7);
  RandomWeights newest = anchor;
  std::vector<Delta> deltas;
  for (const double density : {0.01, 0.9, 0.001, 0.05}) {
    RandomWeights before = newest;
    newest.perturb(density);
    deltas.push_back(Delta::between(before.live(), newest.live()));
  }
  RandomWeights replica(every_dtype(), 8);
  const LiveWeights live = replica.live();
  Patch::stage(live, anchor.live(), deltas, newest.live().hash()).commit();
  EXPECT_TRUE(replica == newest);
}

class SmallDelta : public ::testing::Test {
 protected:
  SmallDelta() {
    after.perturb(0.02);
    file = text_of(Delta::between(before.live(), after.live()).bytes());
  }

  RandomWeights before{{{"w", Dtype::kBF16, {50, 60}}}, 9};
  RandomWeights after = before;
  std::string file;
};

TEST_F(SmallDelta, NoFlippedBitGoesUnnoticed) {
  for (std::size_t bit = 0; bit < 8 * file.size(); ++bit) {
    std::string altered = file;
    altered[bit / 8] = static_cast<char>(altered[bit / 8] ^ 1 << bit % 8);
    EXPECT_THAT([&] { parse(altered); }, Fails<Error>("the.delta")) << bit;
  }
}

TEST_F(SmallDelta, ANewerFormatIsRefusedWithBothVersions) {
  file.replace(file.find(R"("format_version":"2")") + 18, 1, "3");
  EXPECT_THAT([&] { parse(file); }, Fails<BadInput>("format version 3", "up to 2"));
}

TEST_F(SmallDelta, OtherWeightsAreRefused) {
  EXPECT_THAT([&] { stage(after.live(), parse(file)); }, Fails<Corrupt>("hash"));
  RandomWeights reshaped({{"w", Dtype::kBF16, {60, 50}}}, 9);
  EXPECT_THAT([&] { stage(reshaped.live(), parse(file)); }, Fails<BadInput>("shapes"));
  EXPECT_THAT([&] { Delta::between(before.live(), reshaped.live()); },
              Fails<BadInput>("tensor w", "[50, 60]", "[60, 50]"));
}

TEST(ChunkModel, DistanceInvertsSurvival) {
  EXPECT_EQ(survival(0), 1 << kGapBits);
  for (std::uint32_t distance = 0; distance < kReach; ++distance) {
    ASSERT_EQ(distance_at(survival(distance) - 1), distance);
    ASSERT_EQ(distance_at(survival(distance + 1)), distance);
  }
}

}  // namespace
}  // namespace noria
