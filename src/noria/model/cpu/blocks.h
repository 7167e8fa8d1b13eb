#pragma once

#include <algorithm>
#include <cstdint>

#include "noria/model/cpu/gemm.h"

// One block of one term, on the calling thread. gemm.cpp decides who computes which.
namespace noria::model::cpu {

// The operand that fills the vectors is packed and stays in L2, and the other is broadcast as it streams past.
enum class Form {
  kPackRight,  // Many rows repay packing `b`, even if that means transposing it.
  kPackLeft,   // A few rows times a transposed weight, as in decoding: the weight streams, in the order of memory.
  kDots,       // Too few rows or columns to fill vectors, which then run along the depth.
};

inline Form form_of(const Term& term, std::int64_t columns) {
  if (term.b.column_stride == 1 || term.a.column_stride != 1) return Form::kPackRight;
  if (columns <= 32) return Form::kDots;
  return term.rows < 6 || (term.rows <= 128 && term.depth > 128) ? Form::kPackLeft : Form::kPackRight;
}

inline std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// The size of the fewest equal parts of at most `limit`, rounded up to a multiple of `unit`.
inline std::int64_t even_part(std::int64_t total, std::int64_t limit, std::int64_t unit) {
  return divide_up(divide_up(total, divide_up(total, limit)), unit) * unit;
}

// The depth in 32-bit lanes, each of which holds two values if both operands are bf16.
inline std::int64_t lane_depth(const Term& term) {
  return term.a.element == Element::kBF16 ? term.depth / 2 : term.depth;
}

// The lane depth and the columns of `b` that kPackRight holds at a time: about half of a 512 KiB L2.
struct Slab {
  std::int64_t depth, columns;
};

inline Slab slab_of(const Term& term) {
  // A column-major tile costs more to pack, so it is shorter and meets more columns.
  const std::int64_t depth = even_part(lane_depth(term), term.a.column_stride == 1 ? 640 : 256, 1);
  return {depth, 96 * std::min<std::int64_t>(640 / depth, 8)};
}

struct Block {
  std::int64_t row, row_end, column, column_end;
};

// Rows count from the term's first, which is where `out` starts. A kPackLeft block has every row. Blocks with the same
// `job` and the same `a` share its packed copy, so `job` must change whenever `a` may have.
void multiply(const Term& term, Form form, const Block& block, const Output& out, std::uint64_t job);

}  // namespace noria::model::cpu
