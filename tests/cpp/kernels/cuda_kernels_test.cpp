#include <ATen/ops/ones.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "noria/base/error.h"
#include "noria/model/cuda/emulator.h"
#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/trust.h"
#include "noria/model/fused/twins.h"

namespace noria::model {
namespace {

using testing::HasSubstr;

class Twins : public testing::TestWithParam<std::size_t> {
 protected:
  static void expect_agreement(const TrialShape& shape) {
    cuda::take_emulated_work();
    EXPECT_LE(disagreement(static_cast<Fusion>(GetParam()), FusedKernels(Fusions().set(GetParam())), shape, at::kCPU),
              1);
    EXPECT_FALSE(cuda::take_emulated_work().empty());
  }
};

TEST_P(Twins, AgreeOnOneNarrowRow) { expect_agreement({8, 8, 1, 1, 32, 1, 1, 1}); }
TEST_P(Twins, AgreeOnSizesThatFillNoTile) { expect_agreement({136, 104, 6, 2, 96, 259, 19, 11}); }
TEST_P(Twins, AgreeOnRowsWiderThanABlock) { expect_agreement({1544, 1032, 34, 2, 128, 4099, 5, 8}); }
TEST_P(Twins, AgreeOnMoreRowsThanABlock) { expect_agreement({24, 40, 3, 3, 64, 33, 530, 17}); }
TEST_P(Twins, AgreeOnOffsetsPast32Bits) { expect_agreement({40, 24, 2, 1, 32, 77, 18, 3, true}); }

INSTANTIATE_TEST_SUITE_P(Each, Twins, testing::Range<std::size_t>(0, kFusionNames.size()),
                         [](const auto& info) { return std::string(kFusionNames[info.param]); });

// SwiGLU, which the trials of adapters and of few rows also use, is wrong in one element, and drawing fails.
class Faulty final : public PortableKernels {
  void glu(Activation activation, const at::Tensor& gate, const at::Tensor& up, const at::Tensor& out) const override {
    PortableKernels::glu(activation, gate, up, out);
    out.select(0, -1).select(0, -1).add_(1);
  }
  at::Tensor draw(const at::Tensor& /*logits*/, const at::Tensor& /*settings*/) const override {
    throw Error("no kernel image");
  }
};

TEST(Trust, AKernelThatDiffersFailsOrDoesNotFitIsNeverUsed) {
  const DenseShape shape{
      .hidden_size = 24, .intermediate_size = 24, .heads = 1, .kv_heads = 1, .head_dim = 48, .vocab_size = 24};
  const Objections objections = examine_kernels(shape, at::kCPU, [](Fusions) { return std::make_unique<Faulty>(); });
  EXPECT_THAT(objections, testing::ElementsAre("", HasSubstr("differs"), "", HasSubstr("differs"), "", "",
                                               HasSubstr("sizes"), HasSubstr("no kernel image"), HasSubstr("differs")));

  const auto kernels = trusted_kernels(objections);
  const at::Tensor x = at::ones({2, 24}, at::kBFloat16);
  cuda::take_emulated_work();
  kernels->glu(Activation::kSilu, x, x, x.clone());
  kernels->rms_norm(x, {{x[0]}, 0, x.clone()});
  EXPECT_THAT(cuda::take_emulated_work(), testing::ElementsAre(testing::Key("RmsNorm")));
}

TEST(Emulator, AMissingBarrierShowsAsAStaleValue) {
  for (const bool barrier : {false, true}) {
    std::vector<int> shared(64), seen(64);
    cuda::emulate_block(0, 64, [&] {
      shared[cuda::thread_index()] = 1;
      if (barrier) cuda::sync_block();
      seen[cuda::thread_index()] = shared[63 - cuda::thread_index()];
    });
    EXPECT_EQ(std::ranges::count(seen, 1), barrier ? 64 : 32);
  }
}

TEST(Emulator, ACollectiveThatSomeLanesSkipIsAnError) {
  EXPECT_THROW(cuda::emulate_block(0, 32,
                                   [] {
                                     if (cuda::thread_index() < 16) cuda::shuffle_xor(0, 1);
                                   }),
               Error);
}

}  // namespace
}  // namespace noria::model
