"""Tiny random models and adapters, made and evaluated by transformers and PEFT alone."""

import peft
import tokenizers
import torch
import transformers

QUICKSTART_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 0
VOCABULARY = 259
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ARCHITECTURES = {
    "llama": (transformers.LlamaConfig, {"tie_word_embeddings": True}),
    "llama3": (transformers.LlamaConfig, {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": (transformers.Qwen2Config, {"num_key_value_heads": 4}),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 22, "num_key_value_heads": 1, "tie_word_embeddings": True}),
}


def make_tokenizer():
    """Every byte, and the one merge "ab", so that text has more than one spelling in tokens."""
    names = ["<eos>", "<turn>", "ab", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [("a", "b")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(names[:2])
    template = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)


def make_model(folder, architecture, dtype=torch.float32, shard_size="1GB", **changes):
    config_class, settings = ARCHITECTURES[architecture]
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**sizes | settings | changes))
    with torch.no_grad():
        # Biases of zero and norms of one would hide mistakes in both.
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def load(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def make_adapter(model_folder, folder, seed=1, **changes):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | changes
    peft.get_peft_model(load(model_folder), peft.LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained(folder)
    return folder


def next_logprobs(model, prompt, completion, temperature=1.0):
    """The distribution at each position of the completion."""
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, prompt, completion, temperature=1.0):
    return next_logprobs(model, prompt, completion, temperature)[range(len(completion)), completion]


def assert_same(actual, expected, tolerance=2e-5):
    """To fp32 rounding: relative to the largest element, as the error of a sum is."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected).detach()
    scale = expected.abs().max().item()
    assert scale > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, check_dtype=False)


def make_reward_model(folder, model_folder):
    torch.manual_seed(2)
    transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
