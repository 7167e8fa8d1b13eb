#pragma once

#include "noria/model/cuda/simt.cuh"

namespace noria::model::cuda {

// A thread takes 8 columns of one row.
struct Elementwise {
  static constexpr int kMostThreads = 128;
  using Shared = NoShared;

  struct Place {
    int row, column;
  };

  template <class Args>
  static Grid grid(const Args& a) {
    return {a.rows * divide_up(a.width, 8 * kMostThreads), kMostThreads};
  }

  static NORIA_DEVICE Place place(int width) {
    int row = block_index();
    const int band = peel(row, divide_up(width, 8 * kMostThreads));
    return {row, (band * kMostThreads + thread_index()) * 8};
  }
};

NORIA_DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }
NORIA_DEVICE Floats sigmoid(const Floats& x) {
  return each([&](int i) { return sigmoid(x.at[i]); });
}

// Of a float, or of Floats.
template <class T>
NORIA_DEVICE T swiglu(const T& gate, const T& up) {
  return gate * sigmoid(gate) * up;
}

struct SwigluGradients {
  Floats gate, up;
};

NORIA_DEVICE SwigluGradients swiglu_backward(const Floats& gate, const Floats& up, const Floats& d_out) {
  const Floats open = sigmoid(gate), silu = gate * open;
  return {d_out * up * (open + silu - silu * open), d_out * silu};
}

template <>
struct Kernel<Swiglu> : Elementwise {
  static NORIA_DEVICE void run(const Swiglu& a, Shared& /*shared*/) {
    const auto [row, column] = place(a.width);
    if (column >= a.width) return;
    const Floats gate = load(a.gate[row] + column), up = load(a.up[row] + column);
    store(swiglu(gate, up), a.out[row] + column);
  }
};

template <>
struct Kernel<SwigluBackward> : Elementwise {
  static NORIA_DEVICE void run(const SwigluBackward& a, Shared& /*shared*/) {
    const auto [row, column] = place(a.width);
    if (column >= a.width) return;
    const Floats gate = load(a.gate[row] + column), up = load(a.up[row] + column), d_out = load(a.d_out[row] + column);
    const SwigluGradients d = swiglu_backward(gate, up, d_out);
    store(d.gate, a.gate[row] + column);
    store(d.up, a.up[row] + column);
  }
};

}  // namespace noria::model::cuda
