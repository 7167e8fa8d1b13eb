#pragma once

#include "noria/model/cuda/softmax.cuh"

// Sampling by the inverse of the cumulative distribution, in the order of the tokens, as the host's sampler does it.
namespace noria::model::cuda {

NORIA_ANYWHERE int segment_count(const Draw& a) { return divide_up(a.width, kDrawSegment); }
NORIA_DEVICE bool is_greedy(const Draw& a, int row) { return a.settings[2 * row] == 0; }
NORIA_DEVICE float scale_of(const Draw& a, int row) {
  return is_greedy(a, row) ? 1 : static_cast<float>(a.settings[2 * row]);
}

template <>
struct Kernel<DrawMeasure> {
  static constexpr int kMostThreads = kDrawSegment / 8;
  using Shared = float[kWarp];

  static Grid grid(const Draw& a) {
    return {a.rows * segment_count(a), whole_warps(divide_up(a.width, 8), kMostThreads)};
  }

  static NORIA_DEVICE void run(const Draw& a, Shared& scratch) {
    int row = block_index();
    const int first = peel(row, segment_count(a)) * kDrawSegment;
    const Moments m =
        moments_of(a.logits[row] + first, least(kDrawSegment, a.width - first), scale_of(a, row), scratch);
    if (thread_index() > 0) return;
    a.segments[2 * int64_t{block_index()}] = m.peak;
    // NaN if the spread is not finite.
    a.segments[2 * int64_t{block_index()} + 1] = m.mass + 0 * m.spread;
  }
};

// Picks a segment, then a run of its tokens, then one of those.
template <>
struct Kernel<DrawPick> {
  static constexpr int kMostThreads = kMostDrawSegments, kRun = 32;

  struct Shared {
    float scratch[kWarp], segments[kMostDrawSegments], tokens[kDrawSegment], runs[kDrawSegment / kRun];
    int segment;
  };

  static Grid grid(const Draw& a) { return {a.rows, kMostThreads}; }

  // If rounding leaves a remainder, the last possible one takes it.
  static NORIA_DEVICE int pick(const float* weights, int count, double& remaining) {
    int last = 0;
    for (int i = 0; i < count; ++i) {
      if (remaining < weights[i]) return i;
      remaining -= weights[i];
      if (weights[i] > 0) last = i;
    }
    remaining = HUGE_VAL;
    return last;
  }

  static NORIA_DEVICE void run(const Draw& a, Shared& shared) {
    const int row = block_index(), own = thread_index(), segments = segment_count(a);
    const float* stats = a.segments + 2 * int64_t{row} * segments;
    const float scale = scale_of(a, row), own_peak = own < segments ? stats[2 * own] : kLowest;
    const float peak = block_max(own_peak, shared.scratch);
    const float own_mass = own < segments ? stats[2 * own + 1] * fast_exp(own_peak - peak) : 0;
    // Greedy decoding takes the first of the likeliest.
    const bool greedy = is_greedy(a, row);
    shared.segments[own] = greedy ? static_cast<float>(own_peak == peak) : own_mass;
    const float mass = block_sum(own_mass, shared.scratch);
    double remaining = greedy ? 0 : a.settings[2 * row + 1] * mass;
    if (own == 0) shared.segment = pick(shared.segments, segments, remaining);
    sync_block();

    const int first = shared.segment * kDrawSegment;
    const Floats z = load_scaled(a.logits[row], first + own, kMostThreads, a.width, scale);
    NORIA_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int place = own + i * kMostThreads;
      shared.tokens[place] = greedy ? static_cast<float>(z.at[i] == peak) : fast_exp(z.at[i] - peak);
      const float run = lanes_sum(shared.tokens[place]);
      if (lane_index() == 0) shared.runs[place / kRun] = run;
    }
    sync_block();
    if (own > 0) return;
    const int run = pick(shared.runs, kDrawSegment / kRun, remaining) * kRun;
    const int token = first + run + pick(shared.tokens + run, kRun, remaining);
    const bool finite = mass >= 1;
    a.results[2 * row] = finite ? token : -1;
    a.results[2 * row + 1] = finite ? rounded_product(a.logits[row][token], scale) - peak - logf(mass) : 0;
  }
};

}  // namespace noria::model::cuda
