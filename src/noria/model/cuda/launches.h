#pragma once

#include <cstdint>
#include <variant>

#ifdef __CUDACC__
#define NORIA_ANYWHERE __host__ __device__ __forceinline__
#else
#define NORIA_ANYWHERE inline
#endif

// The arguments of each CUDA kernel, free of torch and of CUDA's headers. A row of bf16 values starts at a multiple of
// 16 bytes and has a multiple of 8 values, unless it is one of logits. A null pointer leaves its step out.
namespace noria::model::cuda {

using Bf16 = std::uint16_t;
using std::int64_t;

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;

  NORIA_ANYWHERE T* operator[](int64_t row) const { return data + row * stride; }
};

struct alignas(8) FloatPair {
  float first, second;
};

// Keys or values, by slot and head.
struct Heads {
  Bf16* data = nullptr;
  int64_t slot_stride = 0, head_stride = 0;

  NORIA_ANYWHERE Bf16* at(int64_t slot, int head) const { return data + slot * slot_stride + head * head_stride; }
};

// A thread holds 8 values of a normed row.
inline constexpr int kMostNormWidth = 8192;
inline constexpr int kMostHeadDim = 256;

// x += residual; out = norm(x) * weight
struct RmsNorm {
  Rows<Bf16> x, residual, out;
  const Bf16* weight;
  int64_t rows;
  int width;
  float epsilon;
};

struct RmsNormBackward {
  Rows<Bf16> x, d_out, d_x;
  const Bf16* weight;
  float* d_weight;
  int64_t rows;
  int width;
  float epsilon;
  bool accumulate;
};

struct Swiglu {
  Rows<Bf16> gate, up, out;
  int64_t rows;
  int width;
};

// Overwrites gate and up with their gradients.
struct SwigluBackward {
  Rows<Bf16> gate, up, d_out;
  int64_t rows;
  int width;
};

// The queries, the keys or the values of a layer.
struct RopePart {
  Rows<Bf16> raw, out;
  int heads;
  const Bf16 *bias, *norm;
  float* d_norm;
  Heads cache;
};

// raw += bias; out = rotate(norm(raw)); cache[slot] = out. Values are not rotated, and a negative slot is not written.
struct Rope {
  RopePart parts[3];
  Rows<float> cos, sin;
  const int64_t* slots;
  int64_t tokens;
  int head_dim;
  float epsilon;
};

// Turns `out`, a gradient, into that of `raw`.
struct RopeBackward : Rope {};

// Gathers k and v[slots[i]] into contiguous rows.
struct GatherKeys {
  Heads k, v;
  Rows<Bf16> to_k, to_v;
  const int64_t* slots;
  int64_t rows;
  int heads, head_dim;
};

// Its derivative: token i gets the sum of the rows copies[starts[i]] to copies[starts[i + 1] - 1], and its own d_q.
struct SumKeys {
  Rows<Bf16> from[3], to[3];
  const int64_t *starts, *copies;
  int64_t tokens;
  int q_width, kv_width;
};

// The tensor cores take this many rows and ranks at once.
inline constexpr int kTileRows = 16, kRankChunk = 8;

// Rows that use one adapter, or none if `factors` is null.
struct LoraTile {
  const Bf16* factors;
  int first_row, rows;
  // Padded to whole chunks.
  int rank;
  float scale;
};

// One of the layers that read the same input.
struct LoraPart {
  Rows<Bf16> out;
  int width;
  // A[rank, in] lies at factors + offset * rank, and B^T[rank, out] after it.
  int64_t offset;
  // Without the padding.
  float *d_a, *d_b;
};

struct Lora {
  Rows<Bf16> x;
  int64_t rows;
  int width;
  LoraPart parts[3];
  int part_count;
  // scale * x A^T as [splits, rows, parts, rank], in partial sums over the columns of x, and its gradient.
  float *low, *d_low;
  int splits, rank;
};

struct LoraForward : Lora {
  const LoraTile* tiles;
  int tile_count;
};

// The columns of x that one block of LoraShrink reads at once.
inline constexpr int kShrinkColumns = 1536;

// Sets low, and clears d_low.
struct LoraShrink : LoraForward {};
// out = low B^T
struct LoraExpand : LoraForward {};

// Each part's `out` is its gradient.
struct LoraBackward : Lora {
  LoraTile adapter;
  int true_rank;
  Rows<Bf16> d_x;
};

// d_b += low^T d_out; d_low += scale * d_out B
struct LoraShrinkBackward : LoraBackward {};
// d_a += d_low^T x; d_x = d_low A
struct LoraExpandBackward : LoraBackward {};

// product = silu(gate + low B^T) * (up + low B^T), where the two parts hold the weights' products. `low` has one split.
struct AdaptedSwiglu : LoraForward {
  Rows<Bf16> product;
};

// Its derivative, with LoraShrinkBackward of `gate_up` and LoraExpandBackward of `down`, whose d_x holds the weights'
// share of the product's gradient. Overwrites gate and up with their gradients.
struct SwigluAndFactors {
  LoraBackward gate_up, down;
};

// For ranks of this many chunks.
template <int kChunks>
struct AdaptedSwigluBackward : SwigluAndFactors {};

// out = x W^T + scale * x A^T B^T, with no use for `low`.
struct Products : LoraForward {
  const Bf16* weights[3];
  // Of two parts, silu(first) * second.
  Rows<Bf16> product;
};

inline constexpr int kRowGroup = 8;

// For up to this many groups of rows.
template <int kGroups, bool kGated>
struct FewRows : Products {};

// Of softmax(scale * logits).
struct Softmax {
  Rows<float> logits;
  float *log_normalizer, *entropy;
  int64_t rows;
  int width;
  float scale;
};

// d_logits[row] = the sum of weight * (onehot(token) - softmax) over that row's targets, which start at starts[row].
struct SoftmaxBackward : Softmax {
  Rows<Bf16> d_logits;
  const int64_t *starts, *tokens;
  const float* weights;
};

inline constexpr int kDrawSegment = 2048, kMostDrawSegments = 256;

struct Draw {
  Rows<float> logits;
  // As for DeviceKernels::draw.
  const double* settings;
  double* results;
  // The largest scaled logit and the mass beside it, for each segment of each row.
  float* segments;
  int64_t rows;
  int width;
};

struct DrawMeasure : Draw {};
struct DrawPick : Draw {};

// One query that attends to `keys` slots, in the pages that start at pages[first_page].
struct PagedQuery {
  int64_t token, keys, first_page;
};

// The query heads that one block takes.
inline constexpr int kHeadChunk = 8;

struct Paged {
  Rows<Bf16> q, out;
  Heads k, v;
  const PagedQuery* queries;
  const int64_t* pages;
  int64_t query_count;
  int heads, kv_heads;
  // Up to this many blocks share a query's keys. They meet in partials[queries, heads, splits, head_dim + 2], and count
  // themselves in arrivals[queries, heads], which is zero before and after.
  int splits;
  float* partials;
  int* arrivals;
};

template <int kHeadDim>
struct PagedAttention : Paged {};

using Launch = std::variant<RmsNorm, RmsNormBackward, Swiglu, SwigluBackward, Rope, RopeBackward, GatherKeys, SumKeys,
                            LoraShrink, LoraExpand, LoraShrinkBackward, LoraExpandBackward, AdaptedSwiglu,
                            AdaptedSwigluBackward<1>, AdaptedSwigluBackward<2>, FewRows<1, false>, FewRows<1, true>,
                            FewRows<2, false>, FewRows<2, true>, Softmax, SoftmaxBackward, DrawMeasure, DrawPick,
                            PagedAttention<32>, PagedAttention<64>, PagedAttention<96>, PagedAttention<128>>;

}  // namespace noria::model::cuda
