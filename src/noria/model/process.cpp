#include "noria/model/process.h"

#include <malloc.h>

#include <limits>

#include "noria/base/parallel.h"

namespace noria::model {

void set_up_process(std::size_t threads) {
  set_thread_count(threads);
  // Each step allocates and frees the same temporaries. Returned to the system, they would be faulted in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  mallopt(M_TOP_PAD, 64 << 20);
}

}  // namespace noria::model
