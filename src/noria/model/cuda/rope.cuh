#pragma once

#include "noria/model/cuda/simt.cuh"

// Everything between the QKV product and attention. Neighbouring lanes share a head, and each holds 8 rotated pairs.
namespace noria::model::cuda {

// A thread's values in the two halves of a head.
struct Pairs {
  Floats low, high;
};

struct Turn {
  Floats cos, sin;

  NORIA_DEVICE Pairs forward(const Pairs& x) const { return {x.low * cos - x.high * sin, x.high * cos + x.low * sin}; }
  NORIA_DEVICE Pairs backward(const Pairs& x) const { return {x.low * cos + x.high * sin, x.high * cos - x.low * sin}; }
};

// A thread's place among the heads of the first `parts` of queries, keys and values.
class HeadLane {
 public:
  static NORIA_ANYWHERE int lanes(const Rope& a) {
    int lanes = 1;
    while (lanes * 16 < a.head_dim) lanes *= 2;
    return lanes;
  }

  static NORIA_ANYWHERE int items(const Rope& a, int parts) {
    return (a.parts[0].heads + a.parts[1].heads + (parts == 3 ? a.parts[2].heads : 0)) * lanes(a);
  }

  NORIA_DEVICE HeadLane(const Rope& a, int parts, int item) : head(item), half_(a.head_dim / 2), lanes_(lanes(a)) {
    within = peel(head, lanes_) * 8;
    while (part + 1 < parts && head >= a.parts[part].heads) head -= a.parts[part++].heads;
    inside = head < a.parts[part].heads && within < half_;
    column = head * a.head_dim + within;
  }

  // Zeros from null.
  NORIA_DEVICE Pairs load(const Bf16* from, int offset) const {
    return {widen(load_packed(from, offset, inside)), widen(load_packed(from, offset + half_, inside))};
  }

  NORIA_DEVICE void store(const Pairs& x, Bf16* to, int offset) const {
    if (!inside) return;
    cuda::store(x.low, to + offset);
    cuda::store(x.high, to + offset + half_);
  }

  // Over the head. The whole warp calls it.
  NORIA_DEVICE float mean_product(const Pairs& x, const Pairs& y) const {
    return lanes_sum(dot(x.low, y.low) + dot(x.high, y.high), lanes_) / static_cast<float>(2 * half_);
  }

  NORIA_DEVICE Turn turn(const Rope& a, int64_t token) const { return {angles(a.cos[token]), angles(a.sin[token])}; }

  int part = 0, head, within = 0, column = 0;
  bool inside = false;

 private:
  NORIA_DEVICE Floats angles(const float* row) const {
    const auto* words = reinterpret_cast<const Bf16*>(row + within);
    const Packed halves[2] = {load_packed(words, inside && part < 2), load_packed(words + 8, inside && part < 2)};
    return each([&](int i) { return float_of_bits(halves[i / 4].pairs[i % 4]); });
  }

  int half_, lanes_;
};

NORIA_DEVICE Pairs operator*(const Pairs& x, const Pairs& y) { return {x.low * y.low, x.high * y.high}; }
NORIA_DEVICE Pairs operator*(const Pairs& x, float y) { return {x.low * y, x.high * y}; }

template <>
struct Kernel<Rope> {
  static constexpr int kMostThreads = 256, kLeastBlocks = 3;
  using Shared = NoShared;

  static Grid grid(const Rope& a) { return {a.tokens, whole_warps(HeadLane::items(a, 3), kMostThreads)}; }

  static NORIA_DEVICE void run(const Rope& a, Shared& /*shared*/) {
    const int64_t token = block_index(), slot = a.slots != nullptr ? a.slots[token] : -1;
    for (int first = 0; first < HeadLane::items(a, 3); first += block_threads()) {
      const HeadLane lane(a, 3, first + thread_index());
      const RopePart& part = a.parts[lane.part];
      Pairs x = lane.load(part.raw[token], lane.column);
      const Pairs bias = lane.load(part.bias, lane.column), norm = lane.load(part.norm, lane.within);
      const Turn turn = lane.turn(a, token);
      x = {x.low + bias.low, x.high + bias.high};
      if (part.bias != nullptr && part.raw.data != part.out.data) lane.store(x, part.raw[token], lane.column);
      if (a.parts[0].norm != nullptr) {
        const float scale = inverse_root(lane.mean_product(x, x) + a.epsilon);
        if (part.norm != nullptr) x = x * scale * norm;
      }
      if (lane.part < 2) x = turn.forward(x);
      if (lane.part < 2 || part.bias != nullptr) lane.store(x, part.out[token], lane.column);
      if (lane.part > 0 && slot >= 0) lane.store(x, part.cache.at(slot, lane.head), lane.within);
    }
  }
};

template <>
struct Kernel<RopeBackward> {
  static constexpr int kMostThreads = 256;
  // The gradients of the two norms' weights.
  using Shared = float[2][kMostHeadDim];

  static NORIA_ANYWHERE bool trains_norms(const Rope& a) { return a.parts[0].d_norm != nullptr; }
  static NORIA_ANYWHERE int block_tokens(const Rope& a) { return trains_norms(a) ? 8 : 1; }
  static Grid grid(const Rope& a) {
    return {divide_up(a.tokens, block_tokens(a)), whole_warps(HeadLane::items(a, 2), kMostThreads)};
  }

  static NORIA_DEVICE void run(const Rope& a, Shared& d_norms) {
    if (trains_norms(a)) {
      for (int i = thread_index(); i < a.head_dim; i += block_threads()) d_norms[0][i] = d_norms[1][i] = 0;
      sync_block();
    }
    for (int first = 0; first < HeadLane::items(a, 2); first += block_threads()) {
      const HeadLane lane(a, 2, first + thread_index());
      const Pairs d_norm = derive(a, lane);
      if (!trains_norms(a) || !lane.inside) continue;
      NORIA_UNROLL
      for (int i = 0; i < 8; ++i) {
        atomic_add(&d_norms[lane.part][lane.within + i], d_norm.low.at[i]);
        atomic_add(&d_norms[lane.part][lane.within + i + a.head_dim / 2], d_norm.high.at[i]);
      }
    }
    if (!trains_norms(a)) return;
    sync_block();
    for (int i = thread_index(); i < a.head_dim; i += block_threads()) {
      atomic_add(a.parts[0].d_norm + i, d_norms[0][i]);
      atomic_add(a.parts[1].d_norm + i, d_norms[1][i]);
    }
  }

  // For the block's tokens. Returns their share of the gradient of the norm's weight.
  static NORIA_DEVICE Pairs derive(const Rope& a, const HeadLane& lane) {
    const RopePart& part = a.parts[lane.part];
    const int64_t first = int64_t{block_index()} * block_tokens(a);
    Pairs d_norm{};
    for (int64_t token = first; token < least(a.tokens, first + block_tokens(a)); ++token) {
      Pairs d = lane.turn(a, token).backward(lane.load(part.out[token], lane.column));
      if (a.parts[0].norm != nullptr) {
        Pairs unit = lane.load(part.raw[token], lane.column);
        const float scale = inverse_root(lane.mean_product(unit, unit) + a.epsilon);
        unit = unit * scale;
        d_norm = {d_norm.low + d.low * unit.low, d_norm.high + d.high * unit.high};
        d = d * lane.load(part.norm, lane.within);
        const float along = lane.mean_product(d, unit);
        d = Pairs{d.low - unit.low * along, d.high - unit.high * along} * scale;
      }
      lane.store(d, part.out[token], lane.column);
    }
    return d_norm;
  }
};

}  // namespace noria::model::cuda
