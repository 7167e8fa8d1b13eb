#include "noria/model/cpu/gemm.h"

#include <atomic>
#include <vector>

#include "noria/base/parallel.h"
#include "noria/model/cpu/blocks.h"

namespace noria::model::cpu {
namespace {

using std::int64_t;

// Less work than this does not repay another task.
constexpr int64_t kTaskMultiplies = 128 * 1024;

struct Task {
  const Sum* sum;
  Block block;
};

std::uint64_t new_job() {
  static std::atomic<std::uint64_t> threads;
  thread_local std::uint64_t last = ++threads << 44;
  return ++last;
}

// Reading a weight from memory costs about as much as eight rows of arithmetic.
int64_t column_cost(const Sum& sum) {
  int64_t multiplies = 0;
  for (const Term& term : sum.terms) multiplies += (term.rows + 8) * lane_depth(term);
  return multiplies;
}

// Tasks shrink towards the end. Large ones pack and start cold less often, and small ones let the threads end together.
void divide(std::span<const Sum> sums, std::vector<Task>& tasks) {
  const int64_t shares = thread_count() == 1 ? 1 : 2 * static_cast<int64_t>(thread_count());
  int64_t left = 0;
  for (const Sum& sum : sums) left += sum.columns * column_cost(sum);
  for (const Sum& sum : sums) {
    const Term& first = sum.terms.front();
    const Form form = form_of(first, sum.columns);
    const int64_t cost = column_cost(sum);
    const int64_t most_bands =
        form == Form::kPackLeft ? 1 : std::max<int64_t>(1, first.rows / (form == Form::kDots ? 12 : 120));
    for (int64_t column = 0, width = 0; column < sum.columns && first.rows > 0; column += width) {
      const int64_t share = std::max(left / shares, kTaskMultiplies);
      width = form == Form::kPackLeft ? 24 * std::clamp<int64_t>(share / cost / 24, 1, 64) : slab_of(first).columns;
      width = std::min(width, sum.columns - column);
      const int64_t bands = std::min(divide_up(width * cost, share), most_bands);
      const int64_t band = even_part(first.rows, divide_up(first.rows, bands), 6);
      for (int64_t row = 0; row < first.rows; row += band) {
        tasks.push_back({&sum, {row, std::min(row + band, first.rows), column, column + width}});
      }
      left -= width * cost;
    }
  }
}

void run(const Task& task, std::uint64_t job) {
  const auto& [columns, out, terms] = *task.sum;
  bool accumulate = out.accumulate;
  for (const Term& term : terms) {
    Block block = task.block;
    block.row = std::max<int64_t>(block.row - term.first_row, 0);
    block.row_end = std::min(block.row_end - term.first_row, term.rows);
    if (block.row >= block.row_end) continue;
    multiply(term, form_of(term, columns), block,
             {out.data + term.first_row * out.row_stride, out.row_stride, accumulate}, job);
    accumulate = true;
  }
}

}  // namespace

void gemm(std::span<const Sum> sums) {
  thread_local std::vector<Task> kept;
  std::vector<Task>& tasks = kept;
  tasks.clear();
  divide(sums, tasks);
  parallel_for(tasks.size(), [&tasks, job = new_job()](std::size_t i) { run(tasks[i], job); });
}

void gemm(int64_t m, int64_t n, int64_t k, const Matrix& a, const Matrix& b, const Output& c) {
  const Term term{m, k, a, b};
  if (m > 0 && n > 0) multiply(term, form_of(term, n), {0, m, 0, n}, c, new_job());
}

}  // namespace noria::model::cpu
