#include "noria/model/cuda/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <vector>

#include "noria/base/error.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace noria::model::cuda {
namespace {

using std::uint32_t;

enum class Wait { kNothing, kWarp, kBlock, kEnded };

// What a lane shows the others in a collective.
using Offer = std::array<uint32_t, 6>;

struct Stack {
  const void* bottom = nullptr;
  std::size_t size = 0;
};

void leave_for([[maybe_unused]] const Stack& stack, [[maybe_unused]] void** own_frames) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(own_frames, stack.bottom, stack.size);
#endif
}

Stack arrive([[maybe_unused]] void* own_frames) {
  Stack left;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(own_frames, &left.bottom, &left.size);
#endif
  return left;
}

struct Thread {
  static constexpr std::size_t kStackBytes = 64 << 10;

  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context{};
  Wait wait = Wait::kNothing;
  // Collectives take turns with the two offers, so that a lane may make its next while the others read its last.
  std::array<Offer, 2> offers{};
  int turn = 0;
};

class Block {
 public:
  static Block& current() {
    thread_local Block block;
    return block;
  }

  void run(int index, int threads, const std::function<void()>& body) {
    index_ = index;
    size_ = threads;
    body_ = &body;
    if (std::ssize(threads_) < threads) threads_.resize(threads);
    for (Thread& thread : all()) {
      getcontext(&thread.context);
      thread.context.uc_stack = {.ss_sp = thread.stack.get(), .ss_flags = 0, .ss_size = Thread::kStackBytes};
      makecontext(&thread.context, &start, 0);
      thread.turn = 0;
      thread.wait = Wait::kNothing;
    }
    while (count(all(), Wait::kEnded) < threads) {
      for (int warp = 0; warp < threads / kWarp; ++warp) run_warp(in_order(warp, threads / kWarp) * kWarp);
    }
  }

  void wait(Wait reason) {
    Thread& thread = threads_[running_];
    thread.wait = reason;
    void* frames = nullptr;
    leave_for(scheduler_stack_, reason == Wait::kEnded ? nullptr : &frames);
    swapcontext(&thread.context, &scheduler_);
    arrive(frames);
  }

  // Returns a function from a lane to its offer.
  auto exchange(const Offer& offer) {
    const int turn = threads_[running_].turn ^= 1;
    threads_[running_].offers[turn] = offer;
    wait(Wait::kWarp);
    return [warp = &threads_[running_ / kWarp * kWarp], turn](int lane) -> const Offer& {
      return warp[lane].offers[turn];
    };
  }

  int index() const { return index_; }
  int size() const { return size_; }
  int running() const { return running_; }

 private:
  static void start() {
    Block& block = current();
    block.scheduler_stack_ = arrive(nullptr);
    (*block.body_)();
    block.wait(Wait::kEnded);
  }

  static int count(std::span<const Thread> threads, Wait wait) {
    return static_cast<int>(std::ranges::count(threads, wait, &Thread::wait));
  }

  std::span<Thread> all() { return std::span(threads_).first(size_); }
  int in_order(int i, int count) const { return index_ % 2 == 0 ? i : count - 1 - i; }

  void run_warp(int first) {
    const auto warp = all().subspan(first, kWarp);
    do {
      for (int lane = 0; lane < kWarp; ++lane) resume(first + in_order(lane, kWarp));
    } while (count(warp, Wait::kWarp) == kWarp);
    if (count(warp, Wait::kWarp) > 0) throw Error("only some lanes of a warp of block {} reach a collective", index_);
  }

  void resume(int index) {
    Thread& thread = threads_[running_ = index];
    if (thread.wait == Wait::kEnded) return;
    void* frames = nullptr;
    leave_for({thread.stack.get(), Thread::kStackBytes}, &frames);
    swapcontext(&scheduler_, &thread.context);
    arrive(frames);
  }

  std::vector<Thread> threads_;
  ucontext_t scheduler_{};
  Stack scheduler_stack_;
  const std::function<void()>* body_ = nullptr;
  int index_ = 0, size_ = 0, running_ = 0;
};

float dot_pairs(uint32_t a, uint32_t b) {
  return float_of_bits(a << 16) * float_of_bits(b << 16) +
         float_of_bits(a & 0xFFFF0000U) * float_of_bits(b & 0xFFFF0000U);
}

}  // namespace

void emulate_block(int block, int threads, const std::function<void()>& body) {
  if (threads < kWarp || threads % kWarp != 0) throw Error("a block of {} threads is not whole warps", threads);
  Block::current().run(block, threads, body);
}

int thread_index() { return Block::current().running(); }
int block_threads() { return Block::current().size(); }
int block_index() { return Block::current().index(); }
void sync_block() { Block::current().wait(Wait::kBlock); }

float shuffle_xor(float value, int mask) {
  const auto offer_of = Block::current().exchange({std::bit_cast<uint32_t>(value)});
  return float_of_bits(offer_of((thread_index() % kWarp) ^ mask)[0]);
}

uint32_t transpose(uint32_t pair) {
  const auto offer_of = Block::current().exchange({pair});
  const int row = thread_index() % kWarp / 4, column = thread_index() % 4 * 2;
  const auto element = [&](int r, int c) { return offer_of(4 * r + c / 2)[0] >> (c % 2 * 16) & 0xFFFFU; };
  return element(column, row) | element(column + 1, row) << 16;
}

void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto offer_of = Block::current().exchange({a[0], a[1], a[2], a[3], b0, b1});
  const int row = thread_index() % kWarp / 4, column = thread_index() % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    for (int pair = 0; pair < 4; ++pair) {
      const Offer &left = offer_of(4 * row + pair), &right = offer_of(4 * (column + i % 2) + pair);
      c[i] += dot_pairs(left[i / 2], right[4]) + dot_pairs(left[2 + i / 2], right[5]);
    }
  }
}

}  // namespace noria::model::cuda
