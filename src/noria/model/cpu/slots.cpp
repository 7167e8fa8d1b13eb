#include "noria/model/cpu/slots.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "noria/model/cpu/slots.cpp"
#include <hwy/foreach_target.h>

#include "noria/model/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace noria::model::cpu::HWY_NAMESPACE {
namespace {

using std::int64_t;

// Three queries by four rows, or by four vectors of a row, fill AVX2's registers.
constexpr int64_t kQueries = 3, kAtOnce = 4;
// The rows that all queries meet while they are in the nearest cache.
constexpr int64_t kRun = 8;

// Past the end, the last row stands in.
struct Run {
  std::array<const float*, kRun> rows;

  Run(const Slots& slots, int64_t first) {
    const int64_t last = std::ssize(slots.which) - 1;
    for (int64_t i = 0; i < kRun; ++i) rows[i] = slots.data + slots.which[std::min(first + i, last)] * slots.stride;
  }
};

template <int Queries>
HWY_NOINLINE void dot_run(const Run& run, int64_t rows, int64_t dim, PerQuery queries, float* scores, int64_t stride) {
  const Wide d;
  for (int64_t i = 0; i < rows; i += kAtOnce) {
    hn::Vec<Wide> sums[Queries][kAtOnce];
#pragma GCC unroll 12
    for (int j = 0; j < Queries * kAtOnce; ++j) sums[j / kAtOnce][j % kAtOnce] = hn::Zero(d);
    int64_t at = 0;
    for (; at + kLanes <= dim; at += kLanes) {
      hn::Vec<Wide> parts[Queries];
#pragma GCC unroll 3
      for (int q = 0; q < Queries; ++q) parts[q] = hn::LoadU(d, queries.data + q * queries.stride + at);
#pragma GCC unroll 4
      for (int64_t j = 0; j < kAtOnce; ++j) {
        const auto key = hn::LoadU(d, run.rows[i + j] + at);
#pragma GCC unroll 3
        for (int q = 0; q < Queries; ++q) sums[q][j] = hn::MulAdd(parts[q], key, sums[q][j]);
      }
    }
#pragma GCC unroll 3
    for (int q = 0; q < Queries; ++q) store_sums(sums[q], scores + q * stride + i, false);
    for (; at < dim; ++at) {
      for (int j = 0; j < Queries * kAtOnce; ++j) {
        scores[j / kAtOnce * stride + i + j % kAtOnce] +=
            queries.data[j / kAtOnce * queries.stride + at] * run.rows[i + j % kAtOnce][at];
      }
    }
  }
}

// Does the columns from `at` on that fill that many vectors, and returns where they end.
template <int Queries, int Vectors, class D>
HWY_INLINE int64_t add_columns(const Run& run, int64_t rows, int64_t at, int64_t dim, PerQuery weights, float* out,
                               int64_t stride) {
  const D d;
  for (constexpr int64_t kStep = hn::MaxLanes(D()); at + Vectors * kStep <= dim; at += Vectors * kStep) {
    hn::Vec<D> sums[Queries][Vectors];
#pragma GCC unroll 12
    for (int j = 0; j < Queries * Vectors; ++j) {
      sums[j / Vectors][j % Vectors] = hn::LoadU(d, out + j / Vectors * stride + at + j % Vectors * kStep);
    }
    for (int64_t i = 0; i < rows; ++i) {
      hn::Vec<D> factors[Queries];
#pragma GCC unroll 3
      for (int q = 0; q < Queries; ++q) factors[q] = hn::Set(d, weights.data[q * weights.stride + i]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        const auto value = hn::LoadU(d, run.rows[i] + at + j * kStep);
#pragma GCC unroll 3
        for (int q = 0; q < Queries; ++q) sums[q][j] = hn::MulAdd(factors[q], value, sums[q][j]);
      }
    }
#pragma GCC unroll 12
    for (int j = 0; j < Queries * Vectors; ++j) {
      hn::StoreU(sums[j / Vectors][j % Vectors], d, out + j / Vectors * stride + at + j % Vectors * kStep);
    }
  }
  return at;
}

template <int Queries>
HWY_NOINLINE void add_run(const Run& run, int64_t rows, int64_t dim, PerQuery weights, float* out, int64_t stride) {
  int64_t at = add_columns<Queries, kAtOnce, Wide>(run, rows, 0, dim, weights, out, stride);
  at = add_columns<Queries, 1, Wide>(run, rows, at, dim, weights, out, stride);
  add_columns<Queries, 1, Single>(run, rows, at, dim, weights, out, stride);
}

// Calls body(run, first, rows, q, queries) for each run of rows and each few queries.
template <class Body>
HWY_INLINE void for_runs(const Slots& slots, int64_t count, const Body& body) {
  for (int64_t first = 0; first < std::ssize(slots.which); first += kRun) {
    const Run run(slots, first);
    for (int64_t q = 0, queries = 0; q < count; q += queries) {
      queries = count - q == 4 ? 2 : std::min(kQueries, count - q);
      body(run, first, std::min(kRun, std::ssize(slots.which) - first), q, queries);
    }
  }
}

}  // namespace

void dot_each(const Slots& slots, int64_t count, PerQuery queries, float* scores, int64_t score_stride) {
  for_runs(slots, count, [&](const Run& run, int64_t first, int64_t rows, int64_t q, int64_t few) HWY_ATTR {
    constexpr std::array kKernels{dot_run<1>, dot_run<2>, dot_run<3>};
    kKernels[few - 1](run, rows, slots.dim, {queries.data + q * queries.stride, queries.stride},
                      scores + q * score_stride + first, score_stride);
  });
}

void add_weighted(const Slots& slots, int64_t count, PerQuery weights, float* out, int64_t out_stride) {
  for_runs(slots, count, [&](const Run& run, int64_t first, int64_t rows, int64_t q, int64_t few) HWY_ATTR {
    constexpr std::array kKernels{add_run<1>, add_run<2>, add_run<3>};
    kKernels[few - 1](run, rows, slots.dim, {weights.data + q * weights.stride + first, weights.stride},
                      out + q * out_stride, out_stride);
  });
}

}  // namespace noria::model::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace noria::model::cpu {

HWY_EXPORT(dot_each);
HWY_EXPORT(add_weighted);

void dot_each(const Slots& slots, std::int64_t count, PerQuery queries, float* scores, std::int64_t score_stride) {
  HWY_DYNAMIC_DISPATCH(dot_each)(slots, count, queries, scores, score_stride);
}
void add_weighted(const Slots& slots, std::int64_t count, PerQuery weights, float* out, std::int64_t out_stride) {
  HWY_DYNAMIC_DISPATCH(add_weighted)(slots, count, weights, out, out_stride);
}

}  // namespace noria::model::cpu
#endif
