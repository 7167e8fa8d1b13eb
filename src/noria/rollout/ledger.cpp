#include "noria/rollout/ledger.h"

#include <utility>

namespace noria::rollout {
namespace {

template <class AnyLedger, class Visit>
void for_each_entry(AnyLedger& ledger, const Visit& visit) {
  visit("tokens/generated_total", ledger.generated);
  visit("tokens/trained_total", ledger.trained);
  visit("tokens/stale_total", ledger.stale);
  visit("tokens/no_signal_total", ledger.no_signal);
  visit("tokens/failed_total", ledger.failed);
  visit("tokens/pending", ledger.pending);
  visit("requests/sent_total", ledger.requests.sent);
  visit("requests/completed_total", ledger.requests.completed);
  visit("requests/failed_total", ledger.requests.failed);
  visit("requests/cancelled_total", ledger.requests.cancelled);
  visit("requests/open", ledger.requests.open);
}

}  // namespace

Ledger Ledger::settled() const {
  Ledger after = *this;
  after.stale += std::exchange(after.pending, 0);
  after.requests.cancelled += std::exchange(after.requests.open, 0);
  return after;
}

metrics::Record Ledger::record() const {
  metrics::Record record;
  for_each_entry(*this, [&](const char* name, std::int64_t count) { record[name] = count; });
  return record;
}

Ledger Ledger::of(const metrics::Record& record) {
  Ledger ledger;
  for_each_entry(ledger, [&](const char* name, std::int64_t& count) {
    if (const auto found = record.find(name); found != record.end()) count = static_cast<std::int64_t>(found->second);
  });
  return ledger;
}

}  // namespace noria::rollout
