#include "noria/model/cache.h"

#include "noria/model/arena.h"

namespace noria::model {
namespace {

// A model's attention blocks differ in their windows, and not in their sizes.
HeadShape cached_heads(const Inventory& all) {
  return all.attentions.empty() ? HeadShape{0, 0, 0, {}} : all.attentions.front();
}

}  // namespace

Cache::Cache(const Model& model, std::int64_t slots, std::int64_t cells) {
  const Inventory& all = model.inventory();
  const HeadShape heads = cached_heads(all);
  Arena memory(model.device());
  all_planes_ =
      memory.take({2 * all.key_layers, heads.kv_heads, slots, heads.dim}, model.compute_type()).transpose(1, 2);
  planes_ = all_planes_.unbind();
  routes_ = memory.take({slots, all.route_width}, at::kShort);
  if (const auto& net = all.delta_net) {
    states_ = memory.take({all.state_layers, cells, net->value_heads, net->key_dim, net->value_dim}, at::kFloat);
    recent_inputs_ = memory.take({all.state_layers, cells, net->taps - 1, net->width()}, model.compute_type());
  }
}

std::int64_t Cache::slot_bytes(const Model& model) {
  const Inventory& all = model.inventory();
  const HeadShape heads = cached_heads(all);
  const std::int64_t bytes =
      2 * all.key_layers * heads.kv_heads * heads.dim * model.activation_bytes() + 2 * all.route_width;
  // Slots are counted even if they hold nothing.
  return std::max<std::int64_t>(bytes, 1);
}

std::int64_t Cache::cell_bytes(const Model& model) {
  const auto& net = model.inventory().delta_net;
  if (!net) return 0;
  return model.inventory().state_layers * (4 * net->value_heads * net->key_dim * net->value_dim +
                                           (net->taps - 1) * net->width() * model.activation_bytes());
}

void Cache::copy_slots(std::int64_t from, std::int64_t to, std::int64_t count) const {
  all_planes_.narrow(1, to, count).copy_(all_planes_.narrow(1, from, count));
  if (routes_.numel() > 0) routes_.narrow(0, to, count).copy_(routes_.narrow(0, from, count));
}

void Cache::copy_cell(std::int64_t from, std::int64_t to) const {
  for (const at::Tensor& all : {states_, recent_inputs_}) all.select(1, to).copy_(all.select(1, from));
}

}  // namespace noria::model
