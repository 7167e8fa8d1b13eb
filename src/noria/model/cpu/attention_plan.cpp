#include "noria/model/cpu/attention_plan.h"

#include <algorithm>

namespace noria::model::cpu {
namespace {

using std::int64_t;

constexpr int64_t kMostMembers = 32;
// A bundle is one task for each KV head, so long sequences that share little stay apart and use more threads.
constexpr int64_t kMostOwnSlots = 4096;

void add_tiles(const AttentionSpan& span, std::vector<Bundle>& bundles) {
  for (int64_t first = 0; first < span.queries; first += kMostMembers) {
    const int64_t end = std::min(first + kMostMembers, span.queries);
    Bundle& bundle = bundles.emplace_back(Bundle{std::span(span.slots).first(span.context() + end), {}});
    for (int64_t i = first; i < end; ++i) bundle.members.push_back({span.first_query + i, span.context() + i + 1, {}});
  }
}

// A sequence goes with the neighbour that it shares most with, so a system prompt does not tear groups apart.
void add_by_prefix(std::vector<const AttentionSpan*> spans, std::vector<Bundle>& bundles) {
  std::ranges::sort(spans, {}, &AttentionSpan::slots);
  std::vector<int64_t> with_previous(spans.size() + 1);
  for (std::size_t i = 1; i < spans.size(); ++i) {
    with_previous[i] = std::ranges::mismatch(spans[i]->slots, spans[i - 1]->slots).in1 - spans[i]->slots.begin();
  }
  for (std::size_t first = 0, end = 0; first < spans.size(); first = end) {
    const int64_t common = with_previous[first + 1];
    int64_t own = std::ssize(spans[first]->slots) - common;
    for (end = first + 1; end < spans.size() && end - first < kMostMembers && common > 0; ++end) {
      own += std::ssize(spans[end]->slots) - common;
      if (with_previous[end] != common || with_previous[end + 1] > common || own > std::max(kMostOwnSlots, common)) {
        break;
      }
    }
    const int64_t shared = end - first > 1 ? common : 0;
    Bundle& bundle = bundles.emplace_back(Bundle{std::span(spans[first]->slots).first(shared), {}});
    for (std::size_t i = first; i < end; ++i) {
      bundle.members.push_back({spans[i]->first_query, shared, std::span(spans[i]->slots).subspan(shared)});
    }
  }
}

int64_t pairs(const Bundle& bundle) {
  int64_t sum = 0;
  for (const Bundle::Member& member : bundle.members) sum += member.visible + std::ssize(member.own);
  return sum;
}

}  // namespace

std::vector<Bundle> plan_attention(std::span<const AttentionSpan> spans, bool decoding) {
  std::vector<Bundle> bundles;
  std::vector<const AttentionSpan*> single;
  for (const AttentionSpan& span : spans) {
    if (decoding && span.queries == 1) {
      single.push_back(&span);
    } else {
      add_tiles(span, bundles);
    }
  }
  add_by_prefix(std::move(single), bundles);
  std::ranges::stable_sort(bundles, std::greater(), pairs);
  return bundles;
}

}  // namespace noria::model::cpu
