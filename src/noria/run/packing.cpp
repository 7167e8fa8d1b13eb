#include "noria/run/packing.h"

#include <algorithm>
#include <utility>

namespace noria::run {
namespace {

class Packer {
 public:
  Packer(std::int64_t budget, bool share_prefixes) : budget_(budget), share_prefixes_(share_prefixes) {}

  void add_group(const std::vector<Sequence>& sequences) {
    std::int64_t branches = 0;
    for (std::size_t i = 1; i < sequences.size(); ++i)
      branches += new_tokens(sequences[i - 1].inputs, sequences[i].inputs);
    if (share_prefixes_ && !fits(new_tokens(path_, sequences.front().inputs) + branches)) close_batch();
    for (const Sequence& sequence : sequences) {
      if (!fits(new_tokens(path_, sequence.inputs))) close_batch();
      add(sequence);
    }
  }

  std::vector<MicroBatch> finish() {
    close_batch();
    return std::move(batches_);
  }

 private:
  bool fits(std::int64_t tokens) const { return std::ssize(batch_.layout.tokens) + tokens <= budget_; }

  void add(const Sequence& sequence) {
    const std::int64_t fresh = new_tokens(path_, sequence.inputs);
    Tokens& tokens = batch_.layout.tokens;
    path_ = sequence.inputs;
    slots_.resize(path_.size() - fresh);
    for (std::int64_t i = 0; i < fresh; ++i) slots_.push_back(std::ssize(tokens) + i);
    if (fresh > 0) batch_.layout.spans.push_back({std::ssize(tokens), fresh, slots_});
    tokens.insert(tokens.end(), path_.end() - fresh, path_.end());

    const rollout::Sample& sample = *sequence.sample;
    for (std::size_t i = sequence.first; i < sequence.first + sequence.predictors.size(); ++i) {
      batch_.targets.push_back({slots_[sequence.predictors[i - sequence.first]], sample.tokens[i], sample.logprobs[i],
                                static_cast<float>(sample.advantage), sequences_, std::ssize(sample.tokens)});
      if (!sample.candidates.empty()) batch_.targets.back().candidates = sample.candidates[i];
      if (!sample.token_advantages.empty()) batch_.targets.back().advantage *= sample.token_advantages.at(i);
    }
    add_routes(sequence);
    ++sequences_;
    if (sequence.first == 0) ++batch_.samples;
    if (!share_prefixes_) path_.clear();
  }

  // For the last sequence.
  void add_routes(const Sequence& sequence) {
    if (!sequence.routes.empty()) route_width_ = sequence.sample->routes.width;
    batch_.routes.resize(batch_.layout.tokens.size() * route_width_, -1);
    for (const auto& [first, end, experts] : sequence.routes) {
      for (std::int64_t i = first; i < std::min(end, std::ssize(slots_)); ++i) {
        const auto row = batch_.routes.begin() + slots_[i] * route_width_;
        if (*row < 0) std::copy_n(experts.begin() + (i - first) * route_width_, route_width_, row);
      }
    }
  }

  void close_batch() {
    if (std::exchange(sequences_, 0) == 0) return;
    std::ranges::stable_sort(batch_.targets, {}, &Target::position);
    for (const Target& target : batch_.targets) {
      if (batch_.positions.empty() || batch_.positions.back() != target.position)
        batch_.positions.push_back(target.position);
    }
    batches_.push_back(std::move(batch_));
    batch_ = {};
    route_width_ = 0;
    path_.clear();
  }

  std::int64_t budget_;
  bool share_prefixes_;
  std::vector<MicroBatch> batches_;
  MicroBatch batch_;
  // 0 until a sample of the micro-batch has routes.
  std::int64_t route_width_ = 0;
  std::int64_t sequences_ = 0;
  // The micro-batch's last sequence, and where its tokens lie.
  Tokens path_;
  std::vector<std::int64_t> slots_;
};

}  // namespace

std::vector<MicroBatch> pack(const Forest& forest, std::int64_t token_budget, bool share_prefixes) {
  Packer packer(token_budget, share_prefixes);
  for (const std::vector<Sequence>& group : forest) packer.add_group(group);
  return packer.finish();
}

}  // namespace noria::run
