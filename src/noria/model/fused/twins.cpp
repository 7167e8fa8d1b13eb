#include "noria/model/fused/twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randperm.h>
#include <c10/util/accumulate.h>

#include <cmath>
#include <deque>
#include <limits>

#include "noria/model/tensors.h"

namespace noria::model {
namespace {

using at::Tensor;
using std::int64_t;

constexpr float kUnwritten = std::numeric_limits<float>::quiet_NaN();
// Large enough to matter.
constexpr double kEpsilon = 0.3;
// Tolerances: a few roundings to bf16, and those of several operations in a row.
constexpr double kRounded = 0.025, kChained = 0.05;

struct Result {
  Tensor values;
  // Of an element's size plus the tensor's typical one.
  double tolerance;
};

// One side's run. Both sides draw the same numbers, which bf16 holds exactly.
class Trial {
 public:
  Trial(const PortableKernels& kernels, const TrialShape& shape, at::TensorOptions options)
      : kernels_(kernels), s_(shape), options_(options), spreads_(shape.far && options.dtype() == at::kBFloat16) {}

  std::vector<Result> run(Fusion fusion) {
    constexpr std::array<void (Trial::*)(), kFusionNames.size()> kRuns{
        &Trial::rms_norm, &Trial::swiglu, &Trial::rope, &Trial::lora,    &Trial::gather,
        &Trial::softmax,  &Trial::attend, &Trial::draw, &Trial::few_rows};
    (this->*kRuns.at(static_cast<std::size_t>(fusion)))();
    return std::move(results_);
  }

 private:
  Tensor random(at::IntArrayRef sizes, double scale = 1) {
    return at::empty(sizes, at::kFloat)
        .normal_(0, scale, generator_)
        .to(at::kBFloat16)
        .to(options_.device(), at::kFloat);
  }

  // With gaps between the rows, as the outputs of joined layers have.
  Tensor output(at::IntArrayRef sizes, std::optional<at::ScalarType> type = std::nullopt) const {
    std::vector<int64_t> strides(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) strides[i] = c10::multiply_integers(sizes.slice(i + 1));
    const int64_t width = strides[0];
    if (!type) strides[0] += 8;
    if (spreads_ && sizes[0] > 2) strides[0] += ((int64_t{1} << 31) / (sizes[0] - 2) + 7) / 8 * 8;
    const int64_t size = (sizes[0] - 1) * strides[0] + width;
    const at::TensorOptions options = type ? options_.dtype(type) : options_;
    // Only the pages of an arena that are written take memory.
    const Tensor memory =
        spreads_ ? Arena(options.device()).take({size}, options.dtype().toScalarType()) : at::empty({size}, options);
    return memory.as_strided(sizes, strides).fill_(kUnwritten);
  }

  Tensor input(at::IntArrayRef sizes, double scale = 1) { return output(sizes).copy_(random(sizes, scale)); }
  Tensor indices(const std::vector<int64_t>& values) const { return to_tensor(values, options_.device()); }

  QueriesKeysValues heads(int64_t queries, int64_t keys) {
    return {input({queries, s_.heads, s_.head_dim}), input({keys, s_.kv_heads, s_.head_dim}),
            input({keys, s_.kv_heads, s_.head_dim})};
  }

  const Parameter& vector(int64_t size, bool trained) {
    return parameters_.emplace_back(Parameter{random({size}).to(options_), trained ? random({size}) : Tensor()});
  }

  const Linear& linear(int64_t out, int64_t in, bool bias = false) {
    const Parameter& weight = parameters_.emplace_back(Parameter{random({out, in}, 1 / std::sqrt(in)).to(options_)});
    linears_.reserve(16);
    linears_.push_back({"", linears_.size(), &weight, bias ? &vector(out, false) : nullptr, next_offset_});
    next_offset_ += out + in;
    return linears_.back();
  }

  // For every layer but the second.
  Adapter adapter(int64_t rank) {
    Adapter made{{.r = rank, .lora_alpha = 0.7 * static_cast<double>(rank)},
                 std::vector<std::optional<LoraFactors>>(linears_.size())};
    for (const Linear& layer : linears_) {
      if (layer.index == 1) continue;
      const auto factor = [&](int64_t width, int64_t summed) {
        return Parameter{random({rank, width}, 1 / std::sqrt(summed)), random({rank, width})};
      };
      const Tensor& weight = layer.weight->value;
      made.factors[layer.index] = {factor(weight.size(1), weight.size(1)), factor(weight.size(0), rank)};
    }
    made.cast(linears_, options_);
    return made;
  }

  AdapterRows plan(std::vector<AdapterRange> ranges) const {
    return kernels_.plan_adapters(std::move(ranges), s_.rows, options_.device());
  }

  void keep(std::initializer_list<Tensor> tensors, double tolerance = kRounded) {
    for (const Tensor& values : tensors) {
      if (values.defined()) results_.push_back({values.clone(at::MemoryFormat::Contiguous), tolerance});
    }
  }

  void rms_norm() {
    const std::vector<int64_t> sizes{s_.rows, s_.hidden};
    const Linear& layer = linear(s_.hidden, 8);
    for (const bool trained : {false, true}) {
      const Parameter& weight = vector(s_.hidden, trained);
      const Tensor x = output(sizes), normed = output(sizes), d_out = input(sizes);
      const Kernels::Norm norm{weight, kEpsilon, normed};
      kernels_.add_linear(input({s_.rows, 8}), {layer, x}, {}, input(sizes), trained ? &norm : nullptr);
      if (!trained) kernels_.rms_norm(x, norm);
      const Tensor d_x = trained ? input(sizes) : d_out;
      kernels_.rms_norm_backward(input(sizes), {weight, kEpsilon, d_out}, d_x);
      keep({x, normed, d_x, weight.grad});
    }
  }

  void swiglu() {
    const std::vector<int64_t> sizes{s_.rows, s_.intermediate};
    const Tensor gate = input(sizes, 3), up = input(sizes), out = output(sizes);
    kernels_.glu(Activation::kSilu, gate, up, out);
    kernels_.glu_backward(Activation::kSilu, gate, up, input(sizes));
    keep({out, gate, up});
  }

  void rope() {
    const int64_t q = s_.heads * s_.head_dim, kv = s_.kv_heads * s_.head_dim;
    const Tensor angles = random({s_.rows, s_.head_dim / 2}, 3), x = input({s_.rows, 8});
    for (const auto& [bias, normed] : {std::pair{false, false}, {true, false}, {false, true}, {true, true}}) {
      HeadLayers layer;
      layer.q = linear(q, 8, bias), layer.k = linear(kv, 8, bias), layer.v = linear(kv, 8, bias);
      const QueriesKeysValues raw = heads(s_.rows, s_.rows), d = heads(s_.rows, s_.rows), store = heads(1, s_.rows + 3);
      Projected p{raw, raw, angles.cos(), angles.sin(), kEpsilon};
      if (normed) {
        layer.q_norm = &vector(s_.head_dim, bias), layer.k_norm = &vector(s_.head_dim, bias);
        p.heads.q = output(raw.q.sizes()), p.heads.k = output(raw.k.sizes());
      }
      const Tensor slots = at::randperm(s_.rows + 3, generator_, at::kLong).narrow(0, 0, s_.rows).to(x.device());
      const CacheSlots cache{store.k, store.v, slots};
      kernels_.project_heads(x, layer, {}, p, bias != normed ? &cache : nullptr);
      kernels_.heads_backward(layer, {raw, d, p.cos, p.sin, kEpsilon});
      keep({p.heads.q, p.heads.k, raw.v, store.k, store.v, d.q, d.k});
      if (normed) keep({layer.q_norm->grad, layer.k_norm->grad});
    }
  }

  void lora() {
    const Linear &wide = linear(s_.intermediate, s_.hidden), &plain = linear(8, s_.hidden),
                 &thin = linear(40, s_.hidden);
    const Adapter one = adapter(s_.rank), other = adapter(3);
    const Tensor x = input({s_.rows, s_.hidden}), d_x = output(x.sizes());
    const Tensor a = output({s_.rows, s_.intermediate}), b = output({s_.rows, 8}), c = output({s_.rows, 40});
    const Kernels::Projections all{{wide, a}, {plain, b}, {thin, c}};
    if (s_.rows > 4) {
      kernels_.linear(x, all, plan({{&other, 1, 2}, {&one, 3, s_.rows - 4}}));
      keep({a, b, c});
    }
    const AdapterRows every = plan(all_rows(&one, s_.rows));
    const Kept kept = kernels_.linear(x, all, every);
    keep({a, b, c});
    for (const auto& [layer, d_out] : all) d_out.copy_(random(d_out.sizes()));
    kernels_.linear_backward(x, all, every, kept, d_x);
    keep({d_x});
    kernels_.linear_backward(x, {{thin, c}}, every, {}, d_x);
    keep({d_x});
    for (const auto& factors : one.factors) {
      if (factors) keep({factors->a.grad, factors->b_transposed.grad});
    }
    mlp();
  }

  void mlp() {
    const MlpLayers layers{linear(s_.intermediate, s_.hidden), linear(s_.intermediate, s_.hidden),
                           linear(s_.hidden, s_.intermediate), Activation::kSilu};
    const std::vector<int64_t> wide{s_.rows, s_.intermediate};
    const Tensor x = input({s_.rows, s_.hidden}), d_x = output(x.sizes());
    // One for each build of the backward kernel.
    for (const int64_t rank : {int64_t{3}, s_.rank}) {
      const Adapter one = adapter(rank);
      const AdapterRows every = plan(all_rows(&one, s_.rows));
      MlpTape tape{output(wide), output(wide), output(wide)};
      kernels_.gated_linear(x, layers, every, tape);
      kernels_.mlp_backward(x, layers, every, tape, input(x.sizes()), output(wide), d_x);
      keep({tape.product, d_x}, kChained);
      for (const Linear& layer : {layers.gate, layers.up, layers.down}) {
        keep({one.factors[layer.index]->a.grad, one.factors[layer.index]->b_transposed.grad}, kChained);
      }
    }
  }

  void few_rows() {
    // A few blocks' worth.
    const int64_t outputs = std::min<int64_t>(s_.intermediate, 56);
    const Linear &gate = linear(outputs, s_.hidden), &plain = linear(8, s_.hidden), &up = linear(outputs, s_.hidden);
    const Adapter one = adapter(s_.rank), other = adapter(3);
    // One for each build of the kernel.
    for (const int64_t rows : {5, 15}) {
      const Tensor x = input({rows, s_.hidden}), thin = output({rows, 8});
      const std::vector<AdapterRange> mixed{{&one, 0, 2}, {&other, 3, rows - 4}};
      const AdapterRows adapters = kernels_.plan_adapters(mixed, rows, x.device());
      MlpTape tape{output({rows, outputs}), output({rows, outputs}), output({rows, outputs})};
      kernels_.linear(x, {{plain, thin}, {gate, tape.gate}}, {});
      keep({thin, tape.gate});
      kernels_.linear(x, {{gate, tape.gate}, {plain, thin}, {up, tape.up}}, adapters);
      keep({tape.gate, thin, tape.up});
      kernels_.gated_linear(x, {up, gate, plain, Activation::kSilu}, adapters, tape);
      keep({tape.gate, tape.up});
      keep({tape.product}, kChained);
    }
  }

  void gather() {
    std::vector<int64_t> slots(2 * s_.rows);
    for (int64_t i = 0; i < 2 * s_.rows; ++i) slots[i] = i * i % s_.rows;
    const KeyCopies copies = KeyCopies::of(slots, s_.rows, options_.device());
    const QueriesKeysValues in = heads(s_.rows, s_.rows), gathered = kernels_.gather(in, copies);
    kernels_.gather_backward(heads(s_.rows, std::ssize(slots)), copies, in);
    keep({gathered.k, gathered.v, in.q, in.k, in.v});
  }

  Tensor logits() { return output({s_.rows, s_.vocabulary}, at::kFloat).copy_(random({s_.rows, s_.vocabulary}, 4)); }

  void softmax() {
    std::vector<int64_t> rows, tokens, starts{0};
    for (int64_t row = 0; row < s_.rows; ++row) {
      for (int64_t i = 0; i <= row % 4; ++i) rows.push_back(row), tokens.push_back((row * 37 + i % 2) % s_.vocabulary);
      starts.push_back(std::ssize(rows));
    }
    const Tensor table = logits();
    const Kernels::SoftmaxStats stats = kernels_.softmax(table, 1.3);
    results_ = {{stats.log_normalizer, 1e-5}, {stats.entropy, 1e-4}};
    keep({kernels_.softmax_backward(table, 1.3, stats, {indices(rows), indices(tokens), indices(starts)},
                                    random({std::ssize(rows)}), options_.dtype().toScalarType())});
  }

  void attend() {
    constexpr int64_t kPages = 29;
    std::vector<AttentionSpan> spans;
    int64_t queries = 0, page = 0;
    for (const auto& [count, keys] : {std::pair{1, 1}, {1, 16}, {3, 18}, {1, 300}}) {
      AttentionSpan& span = spans.emplace_back(AttentionSpan{std::exchange(queries, queries + count), count, {}});
      for (int64_t i = 0; i < keys; ++i) {
        if (i % kPageSlots == 0) page = (page + 7) % kPages;
        span.slots.push_back(page * kPageSlots + i % kPageSlots);
      }
    }
    const std::vector<int64_t> sizes{kPages * kPageSlots, s_.kv_heads, s_.head_dim};
    const QueriesKeysValues in{input({queries, s_.heads, s_.head_dim}, 2), output(sizes), output(sizes)};
    for (const AttentionSpan& span : spans) {
      for (const Tensor& cache : {in.k, in.v}) {
        cache.index_copy_(0, indices(span.slots),
                          random({std::ssize(span.slots), s_.kv_heads, s_.head_dim}).to(options_));
      }
    }
    const auto attention =
        kernels_.attention({s_.heads, s_.kv_heads, s_.head_dim, options_}, spans, Attention::Use::kServing);
    // The second layer finds the counters as the first has left them.
    for (int layer = 0; layer < 2; ++layer) {
      Tensor out = output(in.q.sizes());
      attention->forward(in, out);
      keep({out});
    }
  }

  void draw() {
    std::vector<double> settings;
    for (int64_t row = 0; row < s_.rows; ++row) {
      settings.insert(settings.end(),
                      {static_cast<double>(row % 3) * 0.6, std::fmod(0.618 * static_cast<double>(row), 1)});
    }
    const Tensor table = logits();
    table.select(0, s_.rows / 2).select(0, s_.vocabulary - 1).fill_(kUnwritten);
    const Tensor drawn = kernels_.draw(table, to_tensor(settings, options_.device()).view({-1, 2}));
    results_ = {{drawn.select(1, 0), 1e-9}, {drawn.select(1, 1), 1e-4}};
  }

  const PortableKernels& kernels_;
  TrialShape s_;
  at::TensorOptions options_;
  bool spreads_;
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::deque<Parameter> parameters_;
  std::vector<Linear> linears_;
  int64_t next_offset_ = 0;
  std::vector<Result> results_;
};

}  // namespace

double disagreement(Fusion fusion, const PortableKernels& candidate, const TrialShape& shape, at::Device device) {
  const auto actual = Trial(candidate, shape, at::dtype(at::kBFloat16).device(device)).run(fusion);
  const auto expected = Trial(portable_kernels(), shape, at::dtype(at::kFloat).device(device)).run(fusion);
  double worst = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const Tensor right = expected[i].values.to(at::kCPU, at::kDouble);
    const Tensor allowed = (right.abs() + right.square().mean().sqrt()) * expected[i].tolerance + 1e-12;
    const auto own = ((actual[i].values.to(at::kCPU, at::kDouble) - right).abs() / allowed).max().item<double>();
    if (std::isnan(own)) return own;
    worst = std::max(worst, own);
  }
  return worst;
}

}  // namespace noria::model
