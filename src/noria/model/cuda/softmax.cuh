#pragma once

#include "noria/model/cuda/simt.cuh"

// Over the vocabulary, whose size may be odd: a thread's 8 values lie a block apart, and each is read alone.
namespace noria::model::cuda {

// With z = scale * logit and e = exp(z - peak): the largest z, the sum of e, and that of e * (z - peak).
struct Moments {
  float peak = kLowest, mass = 0, spread = 0;

  NORIA_DEVICE void raise(float to) {
    const float shrink = fast_exp(peak - to);
    spread = (spread + mass * (peak - to)) * shrink;
    mass *= shrink;
    peak = to;
  }
};

NORIA_DEVICE Floats load_scaled(const float* logits, int first, int step, int end, float scale) {
  return each([&](int i) {
    if (first + i * step >= end) return kLowest;
    count_bytes(sizeof(float));
    return rounded_product(logits[first + i * step], scale);
  });
}

// Every thread of the block calls it and gets the result. The spread is finite only if every logit is.
NORIA_DEVICE Moments moments_of(const float* logits, int count, float scale, float (&scratch)[kWarp]) {
  Moments m;
  for (int first = thread_index(); first < count; first += 8 * block_threads()) {
    const Floats z = load_scaled(logits, first, block_threads(), count, scale);
    float peak = m.peak;
    NORIA_UNROLL
    for (const float value : z.at) peak = fmaxf(peak, value);
    m.raise(peak);
    NORIA_UNROLL
    for (const float value : z.at) {
      const float e = fast_exp(value - peak);
      m.mass += e;
      m.spread += e * (value - peak);
    }
  }
  m.raise(block_max(m.peak, scratch));
  return {m.peak, block_sum(m.mass, scratch), block_sum(m.spread, scratch)};
}

struct BlockForEachRow {
  static constexpr int kMostThreads = 512;

  static Grid grid(const Softmax& a) { return {a.rows, whole_warps(divide_up(a.width, 8), kMostThreads)}; }
};

template <>
struct Kernel<Softmax> : BlockForEachRow {
  using Shared = float[kWarp];

  static NORIA_DEVICE void run(const Softmax& a, Shared& scratch) {
    const int row = block_index();
    const Moments m = moments_of(a.logits[row], a.width, a.scale, scratch);
    if (thread_index() > 0) return;
    a.log_normalizer[row] = m.peak + logf(m.mass);
    a.entropy[row] = logf(m.mass) - m.spread / m.mass;
  }
};

template <>
struct Kernel<SoftmaxBackward> : BlockForEachRow {
  using Shared = NoShared;

  static NORIA_DEVICE void run(const SoftmaxBackward& a, Shared& /*shared*/) {
    const int row = block_index(), step = block_threads();
    const int64_t begin = a.starts[row], end = a.starts[row + 1];
    const float* logits = a.logits[row];
    const float log_normalizer = a.log_normalizer[row];
    float total = 0;
    for (int64_t target = begin; target < end; ++target) total += a.weights[target];
    for (int first = thread_index(); first < a.width; first += 8 * step) {
      const Floats z = load_scaled(logits, first, step, a.width, a.scale);
      NORIA_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int token = first + i * step;
        if (token >= a.width) continue;
        count_bytes(sizeof(Bf16));
        a.d_logits[row][token] = round_one(-total * fast_exp(z.at[i] - log_normalizer));
      }
    }
    sync_block();
    // A likely token's two terms nearly cancel, so they meet before the rounding. Its first target writes it.
    for (int64_t target = begin + thread_index(); target < end; target += step) {
      const int64_t token = a.tokens[target];
      float own = 0;
      bool is_first = true;
      for (int64_t other = begin; other < end; ++other) {
        if (a.tokens[other] != token) continue;
        own += a.weights[other];
        is_first = is_first && other >= target;
      }
      if (is_first)
        a.d_logits[row][token] =
            round_one(own - total * expf(rounded_product(logits[token], a.scale) - log_normalizer));
    }
  }
};

}  // namespace noria::model::cuda
