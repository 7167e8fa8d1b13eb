"""TRL's and transformers' keys that Noria's config lacks, with what to do instead."""

import re
from typing import Any

# These values describe what Noria does anyway, so a config may keep them.
_AS_IT_IS: dict[str, list[Any]] = {
    "num_iterations": [1],
    "optim": ["adamw_torch", "adamw_torch_fused"],
    "disable_dropout": [True],
    "lora_dropout": [0, 0.0],
    "lora_task_type": ["CAUSAL_LM"],
    "remove_unused_columns": [False],
    "logging_steps": [1],
    "multi_objective_aggregation": ["sum_then_normalize"],
    "do_train": [True],
    **{key: [False] for key in ("fp16", "push_to_hub", "sync_ref_model", "use_dora")},
}

_RENAMED = {
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "data_seed": "seed",
    "activation_checkpointing": "gradient_checkpointing",
    "max_concurrent_rollouts": "max_inflight_tasks",
    "vllm_server_timeout": "server_timeout",
    "rollout_worker_timeout": "server_timeout",
    "vllm_max_model_length": "max_completion_length",
    "warmup_ratio": "warmup_steps",
    "eval_strategy": "eval_steps",
    "save_strategy": "save_steps",
    "generation_batch_size": "per_device_train_batch_size",
    "train_sampling_strategy": "shuffle_dataset",
}

# The first pattern that matches the whole key answers.
_ADVICE = {
    "use_vllm|vllm_mode|vllm_model_impl|use_transformers_.*|transformers_continuous.*|cache_implementation|use_cache": (
        'remove it: replicas always generate, and replica_engine = "vllm" chooses vLLM for them'
    ),
    "vllm_server_.*|vllm_group_port": "list the servers' URLs in replicas",
    "vllm_importance_sampling_.*|off_policy_mask_threshold|delta": (
        "remove it: each ratio is against the sampler's own logprobs, and epsilon and epsilon_high clip it"
    ),
    "vllm_structured_outputs_regex": "reward the format instead, since constrained sampling biases the ratios",
    "vllm_.*": "size the started replicas with kv_cache_gib, or start vLLM yourself and list its URL in replicas",
    "num_iterations|steps_per_generation": "remove it: each sample is trained on once, within max_staleness",
    "num_generations_eval": "a run evaluates greedily; for more answers use noria eval --samples N",
    "optim.*": "remove it: the optimizer is AdamW, set by adam_beta1, adam_beta2, adam_epsilon and weight_decay",
    "lr_scheduler_kwargs": "remove it: lr_scheduler_type and warmup_steps set the whole schedule",
    "sapo_.*|vespo_.*|.*entropy.*|score_centering|num_sampler_logprobs|label_smoothing_factor|router_aux_loss_coef": (
        "remove it: Noria's losses, which loss_type chooses from, have no such term"
    ),
    "multi_objective_aggregation": "remove it: rewards are weighted by reward_weights, added, and then normalised",
    "sync_ref_model|ref_model_.*": "remove it: the reference for beta is always the starting model",
    ".*dropout|neftune_noise_alpha": "remove it: noise would set the trainer apart from the sampler",
    "peft_config|lora_.*|use_dora": (
        "use lora_r, lora_alpha, use_rslora and lora_target_modules, or give a PEFT adapter as model"
    ),
    "load_in_.*|.*bnb_.*": "use load_in_4bit, which is NF4 with double quantization",
    "fp16.*|bf16_full_eval|tf32|dtype|torch_dtype|cast_lm_head_to_fp32": "use bf16; weights keep their stored type",
    "model_init_kwargs|model_revision": "download the model yourself, and give its folder as model",
    "use_cpu": 'use device = "cpu"',
    "max_prompt_length": "remove it: a prompt is never cut, and one that does not fit the context is skipped",
    "auto_find_batch_size|.*_checkpointing_kwargs|pad_to_multiple_of|length_column_name|torch_empty_cache_steps": (
        "remove it: samples are packed to fit the memory, and token_budget overrides that"
    ),
    "attn_implementation|.*liger.*|torch_compile.*": "remove it: Noria has its own kernels",
    "deepspeed|ds3_.*|fsdp.*|ddp_.*|accelerator_config|parallelism_config|local_rank|average_tokens_across_devices|"
    "ignore_bias_buffers": "remove it, and for several GPUs start noria train with torchrun",
    "dataloader_.*|dataset_streaming|remove_unused_columns|label_names": (
        "remove it: rows stay on disk until they are drawn, and the rewards get every column"
    ),
    "log_completions.*|num_completions_to_print|log_unique_prompts|log_multimodal": (
        "remove it: samples.jsonl always has completions, and noria report shows them"
    ),
    "log.*|disable_tqdm|debug|skip_memory_metrics|include_num_input_tokens_seen|trackio_.*": (
        "remove it: every step goes to metrics.jsonl, and to the trackers in report_to"
    ),
    "load_best_model_at_end|metric_for_best_model|greater_is_better": (
        "remove it: the weights with the highest held-out reward are always kept, in output_dir/best"
    ),
    "do_.*|.*eval.*|prediction_loss_only|include_for_metrics": (
        "remove it: eval_dataset is answered before the first step, every eval_steps and after the last"
    ),
    "push_to_hub|hub_.*": "upload the result with `hf upload`, or set bucket to an hf://buckets/ URL",
    "resume_from_checkpoint|ignore_data_skip|restore_callback_states_from_checkpoint|overwrite_output_dir": (
        "give --resume or --resume-from STEP, which continue weights, optimizer and data, or choose another output_dir"
    ),
    "save_only_model|save_on_each_node|enable_jit_checkpoint": (
        "remove it: whole checkpoints go to the bucket every save_steps, and on SIGTERM"
    ),
    "full_determinism": "use max_staleness = 0, with which seed decides a run",
}


def changes_nothing(key: str, value: Any) -> bool:
    return any(value == each and type(value) is type(each) for each in _AS_IT_IS.get(key, []))


def advice_for(key: str) -> str | None:
    if key in _RENAMED:
        return f"use {_RENAMED[key]}"
    return next((advice for pattern, advice in _ADVICE.items() if re.fullmatch(pattern, key)), None)
