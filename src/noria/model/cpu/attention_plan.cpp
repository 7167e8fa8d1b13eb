#include "noria/model/cpu/attention_plan.h"

#include <algorithm>

namespace noria::model::cpu {
namespace {

using std::int64_t;

constexpr int64_t kMostMembers = 32;
// A bundle is one task for each KV head, so long sequences that share little stay apart and use more threads.
constexpr int64_t kMostOwnSlots = 4096;

// Of a sequence with that many tokens, how many the last one no longer sees.
int64_t expired(int64_t length, int64_t window) { return window > 0 ? std::max<int64_t>(length - window, 0) : 0; }

void add_tiles(const AttentionSpan& span, int64_t window, std::vector<Bundle>& bundles) {
  for (int64_t first = 0; first < span.queries; first += kMostMembers) {
    const int64_t end = std::min(first + kMostMembers, span.queries),
                  start = expired(span.context() + first + 1, window);
    Bundle& bundle = bundles.emplace_back(Bundle{std::span(span.slots).first(span.context() + end).subspan(start), {}});
    for (int64_t i = first; i < end; ++i) {
      const int64_t length = span.context() + i + 1;
      bundle.members.push_back({span.first_query + i, length - start, {}, expired(length, window) - start});
    }
  }
}

// A core reads memory a third faster in several streams than in one, and keys may be met in any order.
std::vector<int64_t> interleaved(std::span<const int64_t> slots) {
  constexpr std::size_t kStreams = 8;
  const std::size_t length = (slots.size() + kStreams - 1) / kStreams;
  std::vector<int64_t> order;
  order.reserve(slots.size());
  for (std::size_t first = 0; first < length; ++first) {
    for (std::size_t i = first; i < slots.size(); i += length) order.push_back(slots[i]);
  }
  return order;
}

// One new token, and the slots that it sees.
struct Decoded {
  int64_t query;
  std::span<const int64_t> slots;
};

// A sequence goes with the neighbour that it shares most with, so a system prompt does not tear groups apart.
void add_by_prefix(std::vector<Decoded> all, std::vector<Bundle>& bundles) {
  std::ranges::sort(all, std::ranges::lexicographical_compare, &Decoded::slots);
  std::vector<int64_t> with_previous(all.size() + 1);
  for (std::size_t i = 1; i < all.size(); ++i) {
    with_previous[i] = std::ranges::mismatch(all[i].slots, all[i - 1].slots).in1 - all[i].slots.begin();
  }
  for (std::size_t first = 0, end = 0; first < all.size(); first = end) {
    const int64_t common = with_previous[first + 1];
    int64_t own = std::ssize(all[first].slots) - common;
    for (end = first + 1; end < all.size() && end - first < kMostMembers && common > 0; ++end) {
      own += std::ssize(all[end].slots) - common;
      if (with_previous[end] != common || with_previous[end + 1] > common || own > std::max(kMostOwnSlots, common)) {
        break;
      }
    }
    const int64_t shared = end - first > 1 ? common : 0;
    Bundle& bundle = bundles.emplace_back(Bundle{all[first].slots.first(shared), {}});
    for (std::size_t i = first; i < end; ++i)
      bundle.members.push_back({all[i].query, shared, interleaved(all[i].slots.subspan(shared))});
  }
}

int64_t pairs(const Bundle& bundle) {
  int64_t sum = 0;
  for (const Bundle::Member& member : bundle.members) sum += member.visible + std::ssize(member.own);
  return sum;
}

}  // namespace

std::vector<Bundle> plan_attention(std::span<const AttentionSpan> spans, bool decoding, int64_t window) {
  std::vector<Bundle> bundles;
  std::vector<Decoded> single;
  for (const AttentionSpan& span : spans) {
    if (decoding && span.queries == 1) {
      single.push_back({span.first_query, std::span(span.slots).subspan(expired(std::ssize(span.slots), window))});
    } else {
      add_tiles(span, window, bundles);
    }
  }
  add_by_prefix(std::move(single), bundles);
  std::ranges::stable_sort(bundles, std::greater(), pairs);
  return bundles;
}

}  // namespace noria::model::cpu
