#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace noria::model {

// Hands out uninitialised tensors. On the CPU they are cut from a few large blocks of huge pages, which are kept for
// the next pass: a page fault costs more than the arithmetic on that page. Other devices have allocators that do as
// much.
class Arena {
  struct Position {
    std::size_t block = 0;
    std::int64_t offset = 0;
  };

 public:
  // What is taken during its life is handed out again afterwards. Scopes must end in the reverse of their order.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), start_(arena.next_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { arena_.next_ = start_; }

   private:
    Arena& arena_;
    Position start_;
  };

  explicit Arena(at::Device device) : device_(device) {}

  // The tensor keeps its memory alive, also beyond the arena.
  at::Tensor take(at::IntArrayRef shape, at::ScalarType type);

 private:
  at::Device device_;
  std::vector<at::Tensor> blocks_;
  Position next_;
};

}  // namespace noria::model
