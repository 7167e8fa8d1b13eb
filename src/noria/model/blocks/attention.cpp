#include "noria/model/blocks/block.h"

namespace noria::model {
namespace {

using at::Tensor;

// Grouped attention with RoPE, and perhaps with norms on the queries and keys, a window, and a gate on its output.
class AttentionBlock final : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, const std::string& name, Loader& loader)
      : spec_(spec),
        config_(loader.config()),
        q_(spec.heads * spec.head_dim),
        kv_(spec.kv_heads * spec.head_dim),
        layers_{loader.linear(name + "q_proj", (spec.gated ? 2 : 1) * q_, config_.hidden_size, spec.qkv_bias),
                loader.linear(name + "k_proj", kv_, config_.hidden_size, spec.qkv_bias),
                loader.linear(name + "v_proj", kv_, config_.hidden_size, spec.qkv_bias),
                spec.qk_norm ? loader.take(name + "q_norm.weight", {spec.head_dim}) : nullptr,
                spec.qk_norm ? loader.take(name + "k_norm.weight", {spec.head_dim}) : nullptr},
        o_(loader.linear(name + "o_proj", config_.hidden_size, q_, spec.output_bias)),
        rope_(loader.rope(spec.rope)),
        plan_(loader.attention(
            {spec.heads, spec.kv_heads, spec.head_dim, loader.activations(), spec.window, spec.scale})),
        keys_(loader.keys()) {}

  Needs needs(const Kernels& /*kernels*/) const override {
    const std::int64_t own = 2 * q_ + 2 * kv_, gate = spec_.gated ? q_ : 0;
    return {own + gate + (spec_.qk_norm ? q_ + kv_ : 0), own + 3 * gate, (own + gate) * config_.hidden_size, 2 * q_};
  }

  std::unique_ptr<Tape> forward(const Context& context, const Tensor& x, const Outlet& outlet) const override {
    return std::make_unique<Run>(*this, context, x, outlet);
  }

 private:
  class Run final : public Tape {
   public:
    Run(const AttentionBlock& block, const Context& c, const Tensor& x, const Outlet& outlet)
        : b_(block), c_(c), raw_(new_heads()), heads_(raw_), attended_(like(raw_.q)) {
      if (b_.spec_.qk_norm) heads_.q = like(raw_.q), heads_.k = like(raw_.k);
      if (b_.spec_.gated) gate_ = like(raw_.q);
      const Arena::Scope passing(c.arena);
      const CacheSlots cache =
          c.cache ? CacheSlots{c.cache->keys(b_.keys_), c.cache->values(b_.keys_), c.rows.slots} : CacheSlots{};
      project(x, c.cache ? &cache : nullptr);
      attention_kept_ =
          attention().forward(c.cache ? QueriesKeysValues{heads_.q, cache.keys, cache.values} : heads_, attended_);
      if (outlet.out.defined()) o_kept_ = outlet.write(c, gated(), b_.o_);
    }

    void backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x) override {
      const AdapterRows& adapters = c_.rows.adapters;
      const QueriesKeysValues d = new_heads();
      const Tensor d_attended = like(raw_.q);
      c_.kernels.linear_backward(gated(), {{b_.o_, d_out}}, adapters, o_kept_, d_attended);
      Tensor d_ungated = d_attended;
      if (gate_.defined()) {
        d_ungated = like(attended_).copy_(attended_);
        c_.kernels.glu_backward(Activation::kSigmoid, gate_, d_ungated, d_attended);
      }
      attention().backward(heads_, attended_, attention_kept_, d_ungated, d);
      c_.kernels.heads_backward(b_.layers_, projected(d));
      Tensor d_q = d.q;
      if (gate_.defined()) {
        d_q = c_.take(b_.spec_.heads, 2 * b_.spec_.head_dim);
        const auto halves = d_q.chunk(2, 2);
        halves[0].copy_(d.q), halves[1].copy_(gate_);
      }
      const HeadLayers& to = b_.layers_;
      c_.kernels.linear_backward(x, {{to.q, d_q}, {to.k, d.k}, {to.v, d.v}}, adapters, qkv_kept_, d_x);
    }

   private:
    const Attention& attention() const { return *c_.in.attentions[b_.plan_]; }
    Tensor like(const Tensor& x) const { return c_.arena.take(x.sizes(), c_.type); }

    QueriesKeysValues new_heads() const {
      const auto all = c_.kernels.take_outputs(c_.arena, c_.rows.count, {b_.q_, b_.kv_, b_.kv_}, c_.type);
      const auto heads = [dim = b_.spec_.head_dim](const Tensor& x) {
        return x.as_strided({x.size(0), x.size(1) / dim, dim}, {x.stride(0), dim, 1});
      };
      return {heads(all[0]), heads(all[1]), heads(all[2])};
    }

    Projected projected(const QueriesKeysValues& heads) const {
      const auto& [cos, sin] = c_.in.rotations[b_.rope_];
      return {raw_, heads, cos, sin, b_.config_.norm_epsilon, b_.config_.norm_offset};
    }

    void project(const Tensor& x, const CacheSlots* cache) {
      const HeadLayers& to = b_.layers_;
      if (!gate_.defined()) {
        qkv_kept_ = c_.kernels.project_heads(x, to, c_.rows.adapters, projected(heads_), cache);
        return;
      }
      // Each head's gate follows its query.
      const Tensor both = c_.take(b_.spec_.heads, 2 * b_.spec_.head_dim);
      qkv_kept_ = c_.kernels.linear(x, {{to.q, both}, {to.k, raw_.k}, {to.v, raw_.v}}, c_.rows.adapters);
      const auto halves = both.chunk(2, 2);
      raw_.q.copy_(halves[0]), gate_.copy_(halves[1]);
      c_.kernels.place_heads(to, projected(heads_), cache);
    }

    Tensor gated() const {
      if (!gate_.defined()) return attended_;
      Tensor out = like(attended_);
      c_.kernels.glu(Activation::kSigmoid, gate_, attended_, out);
      return out;
    }

    const AttentionBlock& b_;
    Context c_;
    // Before and after their norms.
    QueriesKeysValues raw_, heads_;
    Tensor attended_, gate_;
    Kept qkv_kept_, attention_kept_, o_kept_;
  };

  AttentionSpec spec_;
  const Config& config_;
  // The widths of all the queries, and of all the keys.
  std::int64_t q_, kv_;
  HeadLayers layers_;
  Linear o_;
  std::size_t rope_, plan_;
  std::int64_t keys_;
};

}  // namespace

std::unique_ptr<Block> load_block(const AttentionSpec& spec, const std::string& name, Loader& loader) {
  return std::make_unique<AttentionBlock>(spec, name, loader);
}

}  // namespace noria::model
