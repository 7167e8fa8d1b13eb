#pragma once

#include <algorithm>
#include <vector>

#include "noria/base/parallel.h"

namespace noria {

// Calls produce(i) in parallel and consume(i, result) in order, with a bounded number of results in memory.
template <class Produce, class Consume>
void produce_in_order(std::size_t count, std::size_t results_per_thread, const Produce& produce,
                      const Consume& consume) {
  const std::size_t wave = results_per_thread * thread_count();
  for (std::size_t first = 0; first < count; first += wave) {
    std::vector<decltype(produce(first))> results(std::min(wave, count - first));
    parallel_for(results.size(), [&](std::size_t i) { results[i] = produce(first + i); });
    for (std::size_t i = 0; i < results.size(); ++i) consume(first + i, results[i]);
  }
}

}  // namespace noria
