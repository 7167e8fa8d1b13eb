#include "noria/train/packing.h"

#include <algorithm>

namespace noria::train {
namespace {

class Packer {
 public:
  explicit Packer(std::int64_t budget) : budget_(budget) {}

  void add_group(const std::vector<Sequence>& sequences) {
    std::int64_t branches = 0;
    for (std::size_t i = 1; i < sequences.size(); ++i)
      branches += new_tokens(sequences[i - 1].inputs, sequences[i].inputs);
    if (!fits(new_tokens(path_, sequences.front().inputs) + branches)) close_row();
    for (const Sequence& sequence : sequences) {
      if (!fits(new_tokens(path_, sequence.inputs))) close_row();
      add(sequence);
    }
  }

  std::vector<Row> finish() {
    close_row();
    return std::move(rows_);
  }

 private:
  bool fits(std::int64_t tokens) const { return std::ssize(row_.layout.tokens) + tokens <= budget_; }

  void add(const Sequence& sequence) {
    const std::int64_t fresh = new_tokens(path_, sequence.inputs);
    Tokens& tokens = row_.layout.tokens;
    path_ = sequence.inputs;
    slots_.resize(path_.size() - fresh);
    for (std::int64_t i = 0; i < fresh; ++i) slots_.push_back(std::ssize(tokens) + i);
    if (fresh > 0) row_.layout.spans.push_back({std::ssize(tokens), fresh, slots_});
    tokens.insert(tokens.end(), path_.end() - fresh, path_.end());

    const rollout::Sample& sample = *sequence.sample;
    for (std::size_t i = 0; i < sample.tokens.size(); ++i) {
      row_.targets.push_back({slots_[sequence.predictors[i]], sample.tokens[i], sample.logprobs[i],
                              static_cast<float>(sample.advantage), row_.samples, std::ssize(sample.tokens)});
    }
    ++row_.samples;
  }

  void close_row() {
    if (row_.samples == 0) return;
    std::ranges::stable_sort(row_.targets, {}, &Target::position);
    for (const Target& target : row_.targets) {
      if (row_.positions.empty() || row_.positions.back() != target.position) row_.positions.push_back(target.position);
    }
    rows_.push_back(std::move(row_));
    row_ = {};
    path_.clear();
  }

  std::int64_t budget_;
  std::vector<Row> rows_;
  Row row_;
  // The row's last sequence, and where its tokens lie.
  Tokens path_;
  std::vector<std::int64_t> slots_;
};

}  // namespace

std::vector<Row> pack(const Forest& forest, std::int64_t token_budget) {
  Packer packer(token_budget);
  for (const std::vector<Sequence>& group : forest) packer.add_group(group);
  return packer.finish();
}

}  // namespace noria::train
