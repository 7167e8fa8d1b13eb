"""`trl_run.py lora|full MODEL URL FOLDER` runs a few steps of TRL's `AsyncGRPOTrainer` on the CPU.

All of TRL is real but its GPU attention kernel, for which plain torch stands in, and its look-up of the GPU's speed.
"""

import itertools
import json
import sys
import types
from pathlib import Path

import datasets
import peft
import requests
import torch
import trl
from trl.trainer import async_grpo_trainer

STEPS = 8


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    outputs = []
    for queries, keys in zip(
        *(itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k)), strict=True
    ):
        q, k, v = (x.transpose(0, 1) for x in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(q, k, v, mask, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def low_tokens(completion_ids, **_):
    return [sum(token < 130 for token in ids) / 4 for ids in completion_ids]


def main(mode, model, url, folder):
    async_grpo_trainer._flash_attn = lambda: types.SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    config = trl.AsyncGRPOConfig(
        output_dir=folder,
        vllm_server_base_url=url,
        max_steps=STEPS,
        max_completion_length=4,
        max_staleness=1,
        temperature=0.8,
        learning_rate=0.01,
        token_budget=128,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": str(i)}]} for i in range(500)])
    arguments = {"model": model, "args": config, "train_dataset": rows, "reward_funcs": low_tokens}
    if mode == "lora":
        trainer = trl.AsyncGRPOTrainer(**arguments, peft_config=peft.LoraConfig(r=4, target_modules="all-linear"))
    else:
        from noria.trl import AsyncGRPOTrainer, WeightTransfer

        trainer = AsyncGRPOTrainer(**arguments, weight_transfer=WeightTransfer(f"{folder}/bucket", url, base=model))
    counts, tell_worker = [], trainer.rollout_worker.update_model_version

    def observe(count):
        counts.append([count, requests.get(url + "/v1/models").json()["data"]])
        tell_worker(count)

    trainer.rollout_worker.update_model_version = observe
    trainer.train()
    trainer.save_model(f"{folder}/trained")
    trainer.state.save_to_json(f"{folder}/trainer_state.json")
    Path(folder, "log.json").write_text(json.dumps({"steps": trainer.state.log_history[:STEPS], "counts": counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
