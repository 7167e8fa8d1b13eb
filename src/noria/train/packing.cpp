#include "noria/train/packing.h"

#include <algorithm>

#include "noria/base/error.h"

namespace noria::train {
namespace {

struct Sequence {
  Tokens inputs;
  // For each sampled token, the place in `inputs` that predicts it.
  std::vector<std::size_t> predictors;
  const rollout::Sample* sample;
};

Sequence sequence_of(const Tokens& prompt, const rollout::Sample& sample) {
  Sequence sequence{prompt, {}, &sample};
  Tokens& inputs = sequence.inputs;
  auto insertion = sample.insertions.begin();
  for (std::size_t i = 0; i < sample.tokens.size(); ++i) {
    for (; insertion != sample.insertions.end() && insertion->before == i; ++insertion) {
      inputs.insert(inputs.end(), insertion->tokens.begin(), insertion->tokens.end());
    }
    if (inputs.empty()) break;
    sequence.predictors.push_back(inputs.size() - 1);
    inputs.push_back(sample.tokens[i]);
  }
  if (sequence.predictors.empty() || sample.logprobs.size() != sample.tokens.size()) {
    throw BadInput("a sample needs a prompt, a completion, and one logprob for each completion token");
  }
  if (insertion != sample.insertions.end()) throw BadInput("a sample's insertions are out of order or past its end");
  inputs.pop_back();
  return sequence;
}

// Tokens of `next` that a row does not have yet if `previous` was its last sequence. In sorted order, no earlier
// sequence shares more with `next` than the one just before it.
std::int64_t new_tokens(const Tokens& previous, const Tokens& next) {
  return next.end() - std::ranges::mismatch(previous, next).in2;
}

std::vector<Sequence> sequences_with_signal(const rollout::Group& group) {
  std::vector<Sequence> sequences;
  for (const rollout::Sample& sample : group.samples) {
    Sequence sequence = sequence_of(group.prompt, sample);
    if (sample.advantage != 0) sequences.push_back(std::move(sequence));
  }
  std::ranges::stable_sort(sequences, {}, &Sequence::inputs);
  return sequences;
}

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
      row_.targets.push_back(
          {slots_[sequence.predictors[i]], sample.tokens[i], sample.logprobs[i], static_cast<float>(sample.advantage)});
    }
    ++row_.samples;
  }

  void close_row() {
    if (row_.samples == 0) return;
    std::ranges::stable_sort(row_.targets, {}, &Target::position);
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

std::vector<Row> pack(std::span<const rollout::Group> groups, std::int64_t token_budget) {
  std::vector<std::vector<Sequence>> sorted;
  for (const rollout::Group& group : groups) {
    if (auto sequences = sequences_with_signal(group); !sequences.empty()) sorted.push_back(std::move(sequences));
  }
  std::ranges::stable_sort(sorted, {}, [](const auto& sequences) -> const Tokens& { return sequences.front().inputs; });
  Packer packer(token_budget);
  for (const std::vector<Sequence>& sequences : sorted) packer.add_group(sequences);
  return packer.finish();
}

}  // namespace noria::train
