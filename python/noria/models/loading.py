"""Loading a model, the same way for the learner and for the replica."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from safetensors import SafetensorError
from transformers.pytorch_utils import Conv1D

from noria._core import BadInput
from noria.models.description import auto_class, quantization_of, read_config
from noria.models.structure import fused_experts, inner_linear_layers


def compute_dtype(device: str, bf16: bool | None) -> torch.dtype:
    in_bf16 = torch.device(device).type != "cpu" if bf16 is None else bf16
    return torch.bfloat16 if in_bf16 else torch.float32


def load_causal_lm(
    folder: Path,
    *,
    device: str = "cpu",
    bf16: bool | None = None,
    load_in_4bit: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """A frozen transformers model with its weights in `compute_dtype`.

    It is in evaluation mode, and should stay so in training too: that is what turns dropout and router noise off.
    """
    config = read_config(folder, trust_remote_code)
    dtype, stored_as = compute_dtype(device, bf16), quantization_of(config)
    options: dict[str, Any] = {}
    if load_in_4bit and stored_as not in (None, "bitsandbytes"):
        raise BadInput(f"load_in_4bit needs unquantized weights, and {folder} is in {stored_as}")
    if (load_in_4bit or stored_as == "bitsandbytes") and not importlib.util.find_spec("bitsandbytes"):
        raise BadInput("4-bit weights need the Python package bitsandbytes: install noria[4bit]")
    if stored_as == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif stored_as == "fp8":
        options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
    elif load_in_4bit and not stored_as:
        options["quantization_config"] = _nf4(empty_causal_lm(folder, dtype, trust_remote_code), dtype)

    # The mean of a tensor's scales is part of its code, and a sum's rounding depends on the number of threads.
    with _loading(folder), _one_thread() if load_in_4bit else contextlib.nullcontext():
        model, report = auto_class(config, folder, trust_remote_code).from_pretrained(
            folder,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trust_remote_code,
            # Those are code from the Hub, and some have no backward pass.
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if wrong := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise BadInput(f"{folder} lacks {wrong[0]}, or has it in another shape than its config.json implies")
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            # On such a CPU bitsandbytes would repack the weights for inference, with rounded scales and no gradient.
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype = dtype
    return _ready(model)


def empty_causal_lm(folder: Path, dtype: torch.dtype, trust_remote_code: bool = False) -> Any:
    """The same model, unquantized, with its parameters on the meta device and its buffers on the host."""
    config = read_config(folder, trust_remote_code)
    with _loading(folder), accelerate.init_empty_weights(include_buffers=False):
        model = auto_class(config, folder, trust_remote_code).from_config(
            config, dtype=dtype, trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    for name, weight in model.named_parameters():
        if any(part in name for part in model._get_dtype_plan(dtype)):
            weight.data = weight.data.float()
    return _ready(model)


def _ready(model: Any) -> Any:
    # torch's grouped product takes only rows that start at multiples of 16 bytes.
    experts = map(model.get_parameter, fused_experts(model))
    if any(size * weight.element_size() % 16 for weight in experts for size in weight.shape[1:]):
        model.set_experts_implementation("eager")
    # Some releases of transformers choose SDPA here, which drops the cap.
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model.eval().requires_grad_(False)


def _nf4(empty: Any, dtype: torch.dtype) -> Any:
    quantized = set(inner_linear_layers(empty))
    linear = [name for name, module in empty.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # transformers takes each as a pattern for the start of a name.
        llm_int8_skip_modules=[f"{name}$" for name in linear if name not in quantized],
    )


@contextlib.contextmanager
def _loading(folder: Path) -> Iterator[None]:
    """Quiet, and with errors that blame the folder."""
    with contextlib.ExitStack() as afterwards:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            afterwards.callback(transformers.logging.enable_progress_bar)
        afterwards.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise BadInput(f"transformers cannot load {folder}: {error}") from None


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
