"""TRL's and transformers' keys that Noria's config lacks, with what to do instead, and their use in a TRL script."""

import re
from typing import Any, Literal, NamedTuple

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
    "dataset_streaming": "pass an IterableDataset to noria.train as dataset",
    "dataloader_.*|remove_unused_columns|label_names": (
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


class Use(NamedTuple):
    """What `noria.GRPOConfig` does with these arguments of TRL's."""

    kind: Literal["honoured", "ignored", "refused"]
    # Separated by spaces.
    keys: str
    # How, why, or what to do instead. A refused argument may keep TRL's default.
    remark: str


def _refused(keys: str, advice: str | None = None) -> Use:
    return Use("refused", keys, advice or str(advice_for(keys.split()[0])))


SCRIPT_ARGUMENTS = [
    Use(
        "honoured",
        "output_dir max_steps num_train_epochs per_device_train_batch_size gradient_accumulation_steps "
        "num_generations seed shuffle_dataset use_cpu bf16 ddp_timeout ddp_backend",
        "",
    ),
    Use(
        "honoured",
        "generation_batch_size steps_per_generation",
        "They set an epoch's length. `max_staleness` says how far sampling runs ahead. A step must hold whole groups.",
    ),
    Use("honoured", "model_init_kwargs trust_remote_code chat_template_kwargs reward_weights", ""),
    Use("honoured", "temperature mask_truncated_completions max_tool_calling_iterations", ""),
    Use("honoured", "top_p top_k min_p", "With [at most 1,024 candidates](training.md#top_p-top_k-and-min_p)."),
    Use("honoured", "max_completion_length", "A number."),
    Use("honoured", "generation_kwargs", "Only `stop`, `stop_strings`, `stop_token_ids` and `eos_token_id`."),
    Use("honoured", "beta use_bias_correction_kl epsilon epsilon_high importance_sampling_level", ""),
    Use("honoured", "loss_type", "`dapo`, `grpo`, `dr_grpo`, `cispo`, and `bnpo` where a step is one batch."),
    Use("honoured", "scale_rewards", "`group` or `none`."),
    Use("honoured", "learning_rate warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm", ""),
    Use("honoured", "lr_scheduler_type", "`linear`, `cosine`, `constant` or `constant_with_warmup`."),
    Use("honoured", "optim", "Any AdamW. Its moments are always in fp32."),
    Use("honoured", "full_determinism", "It sets `max_staleness` to 0."),
    Use(
        "honoured",
        "logging_strategy logging_steps logging_first_step log_on_each_node log_level log_level_replica disable_tqdm "
        "include_num_input_tokens_seen log_completions num_completions_to_print log_unique_prompts",
        "",
    ),
    Use("honoured", "report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id", ""),
    Use(
        "honoured",
        "eval_strategy eval_steps eval_delay eval_on_start num_generations_eval load_best_model_at_end "
        "metric_for_best_model greater_is_better",
        "",
    ),
    Use(
        "honoured",
        "save_strategy save_steps save_total_limit save_only_model enable_jit_checkpoint ignore_data_skip "
        "restore_callback_states_from_checkpoint",
        "",
    ),
    Use(
        "honoured", "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision", ""
    ),
    Use(
        "ignored",
        "use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host "
        "vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length "
        "vllm_tensor_parallel_size use_transformers_continuous_batching transformers_continuous_batching_config "
        "use_transformers_paged cache_implementation use_cache ds3_gather_for_generation",
        "Noria starts its own replicas.",
    ),
    Use(
        "ignored",
        "vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max "
        "vllm_importance_sampling_clip_min vllm_importance_sampling_cap",
        "Each ratio is against the sampler's own logprobs, so nothing is left to correct.",
    ),
    Use(
        "ignored",
        "activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs "
        "auto_find_batch_size pad_to_multiple_of torch_empty_cache_steps per_device_eval_batch_size "
        "eval_accumulation_steps",
        "Samples are packed to fit the memory.",
    ),
    Use(
        "ignored",
        "torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config tf32 "
        "cast_lm_head_to_fp32 fp16 fp16_full_eval bf16_full_eval",
        "Noria has its own kernels. They multiply in bf16 on a GPU if `bf16` is true, and otherwise in fp32.",
    ),
    Use("ignored", "disable_dropout", "Dropout is always off, and a line says so if the model has any."),
    Use(
        "ignored",
        "dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns "
        "label_names train_sampling_strategy length_column_name data_seed",
        "There is no data loader. `seed` orders the rows, and the rewards get every column.",
    ),
    Use(
        "ignored",
        "accelerator_config average_tokens_across_devices ddp_find_unused_parameters ddp_bucket_cap_mb "
        "ddp_broadcast_buffers ddp_static_graph local_rank save_on_each_node fsdp_config",
        "Noria's ranks share a step in their own way, and the gradient is that of the whole step.",
    ),
    Use(
        "ignored",
        "prediction_loss_only eval_do_concat_batches eval_use_gather_object include_for_metrics batch_eval_metrics "
        "logging_nan_inf_filter skip_memory_metrics debug log_multimodal",
        "There is nothing for them to act on.",
    ),
    Use("ignored", "do_train do_eval do_predict resume_from_checkpoint", "As in TRL, only your script reads them."),
    Use(
        "ignored",
        "sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg "
        "ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta "
        "entropy_target",
        "They tune something that is refused.",
    ),
    _refused("num_iterations"),
    _refused("delta off_policy_mask_threshold"),
    _refused("top_entropy_quantile entropy_coef use_adaptive_entropy router_aux_loss_coef label_smoothing_factor"),
    _refused("multi_objective_aggregation"),
    _refused("sync_ref_model"),
    _refused("neftune_noise_alpha"),
    _refused("repetition_penalty", "remove it, and penalise repetition in a reward: it would bias every ratio"),
    _refused("vllm_structured_outputs_regex"),
    _refused("optim_args optim_target_modules"),
    _refused("lr_scheduler_kwargs"),
    _refused(
        "deepspeed fsdp parallelism_config",
        "remove it, and start the script with torchrun: a model that does not fit one GPU is sharded",
    ),
    _refused("log_completions_hub_repo", "remove it, and upload output_dir/completions with `hf upload`"),
]
