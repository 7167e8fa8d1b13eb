"""The sizes of a decoder, and the arithmetic and bytes that follow from them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Work:
    """What a training step computes."""

    tokens: int
    # The positions that reach the last layer's MLP, and those that reach the head.
    last_layer_tokens: int
    head_tokens: int
    # Pairs of a query and a key that it attends to.
    attended: int


@dataclass(frozen=True)
class Shape:
    """A qwen2 model has biases on its queries, keys and values, and a qwen3 model has norms on queries and keys."""

    name: str
    model_type: str
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    tied: bool = True

    def config(self) -> dict[str, Any]:
        return {
            "architectures": [f"{self.model_type.capitalize()}ForCausalLM"],
            "model_type": self.model_type,
            "dtype": "bfloat16",
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        }

    def linears(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear module in a layer."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    @property
    def layer_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.linears().values())

    @property
    def kv_values(self) -> int:
        """The numbers that one token keeps in the KV cache."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def training_flops(self, work: Work) -> int:
        """Forward and backward with frozen weights. The adapter, and whatever is computed twice, earn nothing."""
        qkv = (self.heads + 2 * self.kv_heads) * self.head_dim * self.hidden
        skipped = (work.tokens - work.last_layer_tokens) * (self.layer_weights - qkv)
        layers = work.tokens * self.layers * self.layer_weights - skipped
        head = work.head_tokens * self.vocab * self.hidden
        # A weight takes part in two products, and a pair in six: two forward and four backward.
        return 4 * (layers + head) + 12 * work.attended * self.layers * self.heads * self.head_dim

    def decoding_bytes(self, cached_tokens: float, kv_itemsize: int) -> float:
        """What one step must read: the bf16 weights once, and each cached key and value. The adapter earns nothing."""
        weights = self.layers * self.layer_weights + self.vocab * self.hidden
        return 2 * weights + cached_tokens * self.kv_values * kv_itemsize


QWEN_1_5B = Shape("Qwen2.5-1.5B", "qwen2", 151936, 1536, 8960, layers=28, heads=12, kv_heads=2, head_dim=128)
QWEN_0_5B = Shape("Qwen2.5-0.5B", "qwen2", 151936, 896, 4864, layers=24, heads=14, kv_heads=2, head_dim=64)
SMOLLM_135M = Shape("SmolLM2-135M", "llama", 49152, 576, 1536, layers=30, heads=9, kv_heads=3, head_dim=64)
# Their heads and widths are ones that a GPU's fused kernels take, so those are what gets checked.
TINY_QWEN2 = Shape("tiny Qwen2", "qwen2", 2048, 256, 704, layers=2, heads=2, kv_heads=1, head_dim=128)
TINY_QWEN3 = Shape("tiny Qwen3", "qwen3", 2000, 192, 520, layers=3, heads=6, kv_heads=2, head_dim=64, tied=False)
