#pragma once

#include "noria/model/cuda/slab.cuh"

namespace noria::model::cuda {

// One query over the cache's own pages. A block takes a share of the pages for the query heads of one key head, and a
// warp a page at a time: the keys are the wide matrix and the heads the narrow one, so each key is read once.
template <int kHeadDim>
struct Kernel<PagedAttention<kHeadDim>> {
  static constexpr int kWarps = 4, kMostThreads = kWarps * kWarp, kLeastBlocks = 3;
  static constexpr int kSlabs = kHeadDim / kSlabColumns, kLeastPages = 2 * kWarps;
  static constexpr bool kAwaitsItself = true;
  // A head's unnormalised output is followed by its largest score and its mass.
  static constexpr int kPeak = kHeadDim, kMass = kHeadDim + 1, kPartial = kHeadDim + 2;

  struct Shared {
    float partials[kWarps][kHeadChunk][kPartial + 2];
    bool is_last;
  };

  struct Work {
    PagedQuery query;
    int kv_head, first_head, heads;
  };

  static NORIA_ANYWHERE int chunks(const Paged& a) { return divide_up(a.heads / a.kv_heads, kHeadChunk); }
  static Grid grid(const Paged& a) { return {a.query_count * a.kv_heads * chunks(a) * a.splits, kMostThreads}; }

  static NORIA_DEVICE void run(const Paged& a, Shared& shared) {
    int index = block_index();
    const int chunk = peel(index, chunks(a)), kv_head = peel(index, a.kv_heads);
    const int query = peel(index, static_cast<int>(a.query_count)), split = index, group = a.heads / a.kv_heads;
    const Work work{a.queries[query], kv_head, kv_head * group + chunk * kHeadChunk,
                    least(kHeadChunk, group - chunk * kHeadChunk)};
    const int pages = static_cast<int>(divide_up(work.query.keys, kTileRows));
    const int share = most(kLeastPages, divide_up(pages, a.splits)), splits = most(1, divide_up(pages, share));
    if (split >= splits) return;
    attend(a, work, split * share, least(pages, (split + 1) * share), shared.partials[warp_index()]);
    sync_block();

    Bf16* out = a.out[work.query.token] + work.first_head * kHeadDim;
    const int64_t place = int64_t{query} * a.heads + work.first_head;
    const auto partial = [&](int head, int of) { return a.partials + ((place + head) * a.splits + of) * kPartial; };
    for (int item = thread_index(); item < work.heads * kHeadDim; item += kMostThreads) {
      const int head = item / kHeadDim, column = item % kHeadDim;
      const Merged sum = merge(kWarps, column, [&](int warp, int i) { return shared.partials[warp][head][i]; });
      if (splits == 1) {
        out[item] = sum.output();
        continue;
      }
      partial(head, split)[column] = sum.value;
      if (column > 0) continue;
      partial(head, split)[kPeak] = sum.peak;
      partial(head, split)[kMass] = sum.mass;
    }
    if (splits == 1 || !arrives_last(a.arrivals + place, splits, shared)) return;
    for (int item = thread_index(); item < work.heads * kHeadDim; item += kMostThreads) {
      out[item] = merge(splits, item % kHeadDim, [&](int of, int i) {
                    return load_uncached(partial(item / kHeadDim, of) + i);
                  }).output();
    }
  }

  static NORIA_DEVICE void prefetch_page(const Paged& a, const Work& work, int64_t slot) {
    const int column = lane_index() % 2 * kLineValues;
    if (column >= kHeadDim) return;
    prefetch(a.k.at(slot + lane_index() / 2, work.kv_head) + column);
    prefetch(a.v.at(slot + lane_index() / 2, work.kv_head) + column);
  }

  static NORIA_DEVICE void attend(const Paged& a, const Work& work, int begin, int end,
                                  float (&to)[kHeadChunk][kPartial + 2]) {
    const auto slot_of = [&](int page) { return page < end ? a.pages[work.query.first_page + page] * kTileRows : 0; };
    int64_t slot = slot_of(begin + warp_index());
    prefetch_page(a, work, slot);
    prefetch_page(a, work, slot_of(begin + warp_index() + kWarps));
    await_earlier();
    const Band heads{{a.q[work.query.token] + work.first_head * kHeadDim, kHeadDim}, work.heads, kHeadDim};
    Packed q[kSlabs];
    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) q[i] = heads.half(i * kSlabColumns);
    const float scale = inverse_root(kHeadDim);

    // For this lane's two heads.
    float peaks[2] = {kLowest, kLowest}, masses[2] = {};
    Outer outputs[kSlabs];
    for (int page = begin + warp_index(); page < end; page += kWarps) {
      // The rest of the last page may hold anything.
      const int keys = static_cast<int>(work.query.keys) - page * kTileRows;
      const Band k{{a.k.at(slot, work.kv_head), a.k.slot_stride}, keys, kHeadDim};
      const Band v{{a.v.at(slot, work.kv_head), a.v.slot_stride}, keys, kHeadDim};
      Slab key_slabs[kSlabs], value_slabs[kSlabs];
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) key_slabs[i] = k.slab(i * kSlabColumns);
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) value_slabs[i] = v.slab(i * kSlabColumns);
      slot = slot_of(page + kWarps);
      issue_loads();

      float scores[4] = {};
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) shrink(scores, key_slabs[i], q[i]);
      NORIA_UNROLL
      for (int i = 0; i < 4; ++i) scores[i] = lane_row() + i / 2 * 8 < keys ? scores[i] * scale : kLowest;
      NORIA_UNROLL
      for (int h = 0; h < 2; ++h) {
        float peak = fmaxf(peaks[h], fmaxf(scores[h], scores[h + 2]));
        NORIA_UNROLL
        for (int step = 4; step < kWarp; step *= 2) peak = fmaxf(peak, shuffle_xor(peak, step));
        const float fade = fast_exp(peaks[h] - peak);
        peaks[h] = peak;
        scores[h] = fast_exp(scores[h] - peak);
        scores[h + 2] = fast_exp(scores[h + 2] - peak);
        masses[h] = masses[h] * fade + scores[h] + scores[h + 2];
        NORIA_UNROLL
        for (int i = 0; i < 4 * kSlabs; ++i) outputs[i / 4].sums[i / 2 % 2][i % 2 * 2 + h] *= fade;
      }
      const Narrow weights = transpose(round_narrow(scores));
      NORIA_UNROLL
      for (int i = 0; i < kSlabs; ++i) outputs[i].add(weights, value_slabs[i]);
    }

    NORIA_UNROLL
    for (int i = 0; i < kSlabs; ++i) outputs[i].write(to, i * kSlabColumns);
    NORIA_UNROLL
    for (int h = 0; h < 2; ++h) {
      NORIA_UNROLL
      for (int step = 4; step < kWarp; step *= 2) masses[h] += shuffle_xor(masses[h], step);
      if (lane_row() > 0) continue;
      to[lane_pair() + h][kPeak] = peaks[h];
      to[lane_pair() + h][kMass] = masses[h];
    }
  }

  struct Merged {
    float peak = kLowest, mass = 0, value = 0;

    // Zero for a query that only pads a batch.
    NORIA_DEVICE Bf16 output() const { return round_one(mass == 0 ? 0 : fast_divide(value, mass)); }
  };

  // One column of `count` partial results. Their loads do not wait for each other.
  template <class Read>
  static NORIA_DEVICE Merged merge(int count, int column, const Read& read) {
    Merged sum;
    for (int first = 0; first < count; first += 4) {
      Merged parts[4];
      NORIA_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first + i < count) parts[i] = {read(first + i, kPeak), read(first + i, kMass), read(first + i, column)};
      }
      NORIA_UNROLL
      for (const Merged& part : parts) {
        const float peak = fmaxf(sum.peak, part.peak);
        const float before = fast_exp(sum.peak - peak), now = fast_exp(part.peak - peak);
        sum = {peak, sum.mass * before + part.mass * now, sum.value * before + part.value * now};
      }
    }
    return sum;
  }

  static NORIA_DEVICE bool arrives_last(int* arrivals, int blocks, Shared& shared) {
    fence();
    sync_block();
    if (thread_index() == 0) {
      shared.is_last = atomic_increment(arrivals) == blocks - 1;
      if (shared.is_last) *arrivals = 0;
      fence();
    }
    sync_block();
    return shared.is_last;
  }
};

}  // namespace noria::model::cuda
