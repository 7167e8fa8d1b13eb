#include "noria/model/fused/few_rows.h"

#include "noria/model/cuda/runtime.h"
#include "noria/model/fused/arguments.h"
#include "noria/model/fused/lora.h"

namespace noria::model::fused {
namespace {

template <bool kGated>
cuda::Launch launch_for(const cuda::Products& products) {
  if (products.rows <= cuda::kRowGroup) return cuda::FewRows<1, kGated>{products};
  return cuda::FewRows<2, kGated>{products};
}

}  // namespace

bool are_few_rows(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters) {
  return x.size(0) <= 2 * cuda::kRowGroup && projections.begin()->out.scalar_type() == at::kBFloat16 &&
         (adapters.ranges.empty() || adapters.tiles.defined());
}

void few_rows(const at::Tensor& x, Kernels::Projections projections, const AdapterRows& adapters,
              const at::Tensor& product) {
  const cuda::Lora layers = layers_of(x, projections);
  const bool adapted = has_lora_tiles(projections, adapters);
  cuda::Products products{adapted ? with_tiles(layers, adapters) : cuda::LoraForward{layers, nullptr, 0}, {}, {}};
  for (const cuda::Bf16** weight = products.weights; const Kernels::Projection& projection : projections) {
    *weight++ = value_of(projection.layer.weight);
  }
  if (!product.defined()) return cuda::launch(x.device(), launch_for<false>(products));
  products.product = rows(product);
  cuda::launch(x.device(), launch_for<true>(products));
}

}  // namespace noria::model::fused
