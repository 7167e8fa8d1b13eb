"""What `noria.GRPOTrainer` trains, and what it tells a script, against TRL and against autograd."""

import copy
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import transformers
import trl
from call_models import tokenizer_of
from hub_stand_in import hub_stand_in
from noria.run.saved_state import SavedState
from runs import ROWS, lower_half
from tiny import assert_same, load, logprobs, make_model, make_tokenizer

import noria

SMALL = {"bf16": False, "num_generations": 4, "max_completion_length": 4, "logging_steps": 1, "disable_tqdm": True}


def arguments(folder, **changes):
    own = {"noria_kwargs": {"threads": 1, "device": "cpu"}, "learning_rate": 0.01, "save_strategy": "no"}
    return noria.GRPOConfig(str(folder), **SMALL | own | changes)


def trained(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_the_first_gradient_is_trls_for_the_objects_as_they_are_in_memory(kind, tiny, tmp_path, capsys):
    model, tokenizer, groups = load(tiny), make_tokenizer(), []
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    if kind == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_dropout=0.1))
    reference = copy.deepcopy(model).eval()

    def reward(completion_ids, trainer_state, **_):
        assert trainer_state is trainer.state
        groups.append(completion_ids)
        return [ids[0] / 100 for ids in completion_ids]

    args = arguments(tmp_path, max_steps=1, temperature=0.8)
    rows = [{"prompt": [{"role": "user", "content": "hello"}]}] * 2
    trainer = noria.GRPOTrainer(model, reward, args, rows, processing_class=tokenizer)
    result = trainer.train()

    prompt, terms = tokenizer("[hello]").input_ids, []
    for group in groups:
        rewards = torch.tensor([ids[0] / 100 for ids in group])
        for ids, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            found = logprobs(reference, prompt, ids, 0.8)
            terms.append(-advantage * (found - found.detach()).exp())
    (loss := torch.cat(terms).mean()).backward()
    weights = [weight for weight in reference.parameters() if weight.requires_grad]
    log = trainer.state.log_history[0]
    assert log["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(weights, 1.0).item(), rel=1e-4)
    assert (result.global_step, result.training_loss) == (1, pytest.approx(loss.item(), abs=1e-5))
    everything = torch.tensor([ids[0] / 100 for group in groups for ids in group])
    assert (log["reward"], log["reward_std"]) == pytest.approx((everything.mean().item(), everything.std().item()))
    assert log["num_tokens"] == sum(len(prompt + ids) for group in groups for ids in group)

    torch.optim.AdamW(weights, 0.01, weight_decay=0).step()
    assert trainer.model is model
    # Adam's first step is the gradient's sign, which rounding decides where that is almost 0.
    assert (trained(model) - trained(reference)).abs().gt(1e-4).float().mean() < 0.01
    printed = capsys.readouterr().out
    assert "max_staleness is 1" in printed and ("dropout" in printed) == (kind == "adapter")


def test_a_checkpoint_in_bf16_is_linked_and_the_model_gets_the_updates_that_it_would_round_away(tmp_path):
    folder, links = make_model(tmp_path / "model", "llama", torch.bfloat16), []

    def reward(completion_ids, **_):
        links.extend(path.is_symlink() for path in tmp_path.glob("out/_start-*/model/*.safetensors"))
        return [ids[0] for ids in completion_ids]

    args = arguments(tmp_path / "out", max_steps=1, learning_rate=1e-6, bf16=None)
    trainer = noria.GRPOTrainer(str(folder), reward, args, ROWS)
    trainer.train()
    assert links and all(links)
    assert (trained(trainer.model) - trained(load(folder))).abs().median().item() == pytest.approx(1e-6, rel=0.05)


def test_an_adapter_trains_on_the_four_bit_weights_that_the_script_has_loaded(tmp_path):
    folder = make_model(tmp_path / "model", "llama", hidden_size=64, intermediate_size=128)
    keywords = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
    keywords["peft_config"] = peft.LoraConfig(modules_to_save=["norm"])
    trainer = noria.GRPOTrainer(str(folder), lower_half, arguments(tmp_path / "out", max_steps=1), ROWS, **keywords)
    before = trained(trainer.model)
    trainer.train()
    assert not torch.equal(trained(trainer.model), before)
    assert trainer.state.log_history[0]["ratio"] == pytest.approx(1, abs=1e-3)


class Recorder(transformers.TrainerCallback):
    """Raises every flag once."""

    def __init__(self):
        self.events, self.weights = [], []

    def __getattribute__(self, name):
        if not name.startswith("on_") or name == "on_prediction_step":
            return object.__getattribute__(self, name)

        def record(args, state, control, model, lr_scheduler, **_):
            rate = round(lr_scheduler.get_last_lr()[0], 9) if lr_scheduler else None
            self.events.append((name, state.global_step, round(state.epoch, 6), rate))
            if name == "on_step_end":
                self.weights.append(trained(model))
                flags = {1: "should_log", 2: "should_epoch_stop", 3: "should_evaluate", 4: "should_save"}
                setattr(control, flags.get(state.global_step, "should_log"), True)
                control.should_training_stop = state.global_step == 6

        return record


def test_callbacks_get_trls_events_and_their_flags_are_obeyed(tiny, tmp_path):
    rows, recorders = datasets.Dataset.from_list(ROWS[:6]), []
    settings = SMALL | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    settings |= {"logging_strategy": "epoch", "save_strategy": "no", "warmup_steps": 0.1, "eval_on_start": True}
    for package in (trl, noria):
        recorders.append(Recorder())
        args = package.GRPOConfig(str(tmp_path / package.__name__), **settings)
        trainer = package.GRPOTrainer(str(tiny), lower_half, args, rows, rows.take(2), callbacks=recorders[-1:])
        # Nothing here needs the main thread.
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(trainer.train).result().global_step == 6
    theirs, ours = recorders
    assert ours.events == theirs.events
    assert not any(torch.equal(*pair) for pair in itertools.pairwise(ours.weights))
    assert torch.equal(trained(load(tmp_path / "noria/checkpoint-4")), ours.weights[3])
    assert torch.equal(trained(trainer.model), ours.weights[5])


def test_early_stopping_ends_with_the_best_weights_of_a_named_set(tiny, tmp_path):
    def peaks_at_step_2(completion_ids, trainer_state, kind, **_):
        peak = {"easy": 4, "hard": 2}
        return [
            -abs(trainer_state.global_step - peak[name]) if name in peak else ids[0]
            for ids, name in zip(completion_ids, kind, strict=True)
        ]

    rows = {kind: datasets.Dataset.from_list([{"prompt": "a", "kind": kind}] * 2) for kind in ("train", "hard", "easy")}
    rows["easy"] = rows["easy"].to_iterable_dataset()
    args = arguments(
        tmp_path,
        max_steps=50,
        top_p=0.95,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="hard_reward",
        report_to="tensorboard",
    )
    stopper = transformers.EarlyStoppingCallback(2)
    trainer = noria.GRPOTrainer(str(tiny), peaks_at_step_2, args, rows.pop("train"), rows, callbacks=[stopper])
    assert trainer.train().global_step == 4
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    best, last = (trained(load(tmp_path / f"checkpoint-{step}")) for step in (2, 4))
    assert torch.equal(trained(trainer.model), best) and not torch.equal(best, last)
    assert [log["eval_easy_reward"] for log in trainer.state.log_history if "eval_easy_loss" in log] == [-3, -2, -1, 0]
    assert any(b"train/reward" in file.read_bytes() for file in tmp_path.rglob("events.out.*"))


@pytest.mark.parametrize("kind", ["model", "adapter"])
def test_a_checkpoint_resumes_anywhere_to_the_weights_of_an_unbroken_run(kind, tiny, tmp_path):
    def make(folder):
        endless = datasets.IterableDataset.from_generator(lambda: itertools.cycle(ROWS))
        args = arguments(tmp_path / folder, max_steps=4, max_staleness=0, save_strategy="steps", save_steps=2, beta=0.1)
        adapter = peft.LoraConfig() if kind == "adapter" else None
        return noria.GRPOTrainer(str(tiny), lower_half, args, endless, peft_config=adapter)

    (unbroken := make("first")).train()
    shutil.move(tmp_path / "first/checkpoint-2", tmp_path / "moved")
    shutil.rmtree(tmp_path / "first")
    (resumed := make("second")).train(resume_from_checkpoint=str(tmp_path / "moved"))
    assert_same(trained(resumed.model), trained(unbroken.model), 1e-3)
    for key in ("reward", "learning_rate", "num_tokens", "step"):
        assert [log.get(key) for log in resumed.state.log_history] == [
            log.get(key) for log in unbroken.state.log_history
        ]

    (tmp_path / "second/checkpoint-6").mkdir()
    finished = make("second")
    assert finished.train(resume_from_checkpoint=True).global_step == 4
    assert torch.equal(trained(finished.model), trained(resumed.model))


def test_a_stored_ledger_of_prompts_opens():
    used, folder = [], Path(__file__).parents[1] / "fixtures/script-checkpoint-v1"
    SavedState(folder).use_up_prompts(SimpleNamespace(consume_prompt=used.append))
    SavedState(folder, skips_used_prompts=False).use_up_prompts(SimpleNamespace(consume_prompt=used.append))
    assert used == [0, 2, 4]


class Dice:
    def reset(self, **_):
        return "Roll."

    def roll(self, sides: int) -> int:
        """Rolls a die.

        Args:
            sides: How many it has.
        """
        return sides

    def get_reward(self):
        return 0.5


def test_an_environment_supplies_the_prompts_and_a_reward(tmp_path):
    tokenizer = tokenizer_of("qwen3")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 2048}
    model = transformers.AutoModelForCausalLM.from_config(load(make_model(tmp_path / "model", "qwen3", **sizes)).config)

    def has_dice(environments, **_):
        return [isinstance(each, Dice) for each in environments]

    args = arguments(tmp_path / "out", max_steps=1)
    trainer = noria.GRPOTrainer(model, has_dice, args, processing_class=tokenizer, environment_factory=Dice)
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["rewards/Dice/mean"], log["rewards/has_dice/mean"], log["reward"]) == (0.5, 1, 1.5)


NOTEBOOK = """
import asyncio, json, signal, sys
sys.modules["trl"] = None
import psutil, transformers
from noria import GRPOConfig, GRPOTrainer

async def reward(completion_ids, trainer_state, **kwargs):
    await asyncio.sleep(0)
    return [ids[0] for ids in completion_ids]

def interrupt(completions, trainer_state, **kwargs):
    if trainer_state.global_step >= 2 and trainer_state.max_steps > 3:
        signal.raise_signal(signal.SIGINT)
    return [0] * len(completions)

async def cell():
    args = GRPOConfig("out", max_steps=1000, max_completion_length=4, learning_rate=0.01, save_steps=2, max_staleness=0,
                      hub_model_id="me/model", hub_token="hf_test", hub_private_repo=True, push_to_hub=True)
    trainer = GRPOTrainer(sys.argv[1], [reward, interrupt], args, [{"prompt": "a"}])
    try:
        trainer.train()
    except KeyboardInterrupt:
        trainer.save_model("interrupted")
        facts = [trainer.state.global_step, len(psutil.Process().children())]
    args.max_steps = 3
    facts.append(trainer.train(resume_from_checkpoint=True).global_step)
    trainer.push_to_hub(dataset_name="me/rows")
    print(json.dumps(facts))

signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.new_event_loop().run_until_complete(cell())
"""


def test_within_an_event_loop_and_without_trl_a_run_is_interrupted_resumed_and_pushed(tiny, tmp_path):
    with hub_stand_in() as hub:
        variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", NOTEBOOK, str(tiny)]
        ended = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout.splitlines()[-1]) == [2, 0, 3] and "3/3" in ended.stderr
    assert torch.equal(trained(load(tmp_path / "interrupted")), trained(load(tmp_path / "out/checkpoint-2")))
    assert hub.files["model.safetensors"] == (tmp_path / "out/checkpoint-3/model.safetensors").read_bytes()
    assert b"me/rows" in hub.files["README.md"] and not [name for name in hub.files if "/" in name]
    assert not [name for name, content in hub.files.items() if b"hf_test" in content]
    assert hub.tokens == {"Bearer hf_test"} and hub.created["visibility"] == "private"


RANKS = """
import sys
from noria import GRPOConfig, GRPOTrainer

args = GRPOConfig("out", per_device_train_batch_size=4, max_completion_length=4, learning_rate=0.01, num_train_epochs=1)
rows = [{"prompt": "a"}] * 2
trainer = GRPOTrainer(sys.argv[1], lambda completion_ids, **_: [ids[0] for ids in completion_ids], args, rows, rows)
assert trainer.train().global_step == 2 and trainer.evaluate()["eval_reward"] > 0
trainer.save_model()
"""


def test_ranks_share_each_step(tiny, tmp_path):
    (tmp_path / "script.py").write_text(RANKS)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launch, "script.py", tiny], cwd=tmp_path, check=True)
    step = json.loads((tmp_path / "out/_noria/metrics.jsonl").read_text().splitlines()[0])
    assert (step["batch/ranks"], step["batch/samples_per_step"]) == (2, 8)
    assert not torch.equal(trained(load(tmp_path / "out")), trained(load(tiny)))


def test_what_a_run_would_pass_over_is_refused(tiny, tmp_path):
    class OwnLoss(noria.GRPOTrainer):
        def compute_loss(self, *_):
            raise NotImplementedError

    def refusal(model=str(tiny), trainer=noria.GRPOTrainer, rows=ROWS, resume=None, **keywords):
        with pytest.raises(noria.BadInput) as raised:
            trainer(model, lower_half, arguments(tmp_path), rows, **keywords).train(resume)
        return str(raised.value)

    frozen = load(tiny)
    frozen.model.norm.requires_grad_(False)
    assert "model.norm.weight is frozen" in refusal(frozen)
    assert "is_trainable=True" in refusal(peft.get_peft_model(load(tiny), peft.LoraConfig()).requires_grad_(False))
    assert "use peft.LoraConfig" in refusal(peft_config=peft.IA3Config())
    assert "AutoModelForCausalLM" in refusal(transformers.AutoModel.from_pretrained(tiny))
    assert "OwnLoss.compute_loss would never be called" in refusal(trainer=OwnLoss)
    assert "optimizers is not supported" in refusal(optimizers=(object(), None))
    assert "rollout_func is not supported" in refusal(rollout_func=print)
    assert "give max_steps" in refusal(rows=iter(ROWS))
    assert "text alone" in refusal(rows=datasets.Dataset.from_list([ROWS[0] | {"image": "a.png"}]))
    with pytest.raises(noria.BadInput, match="set them in GRPOConfig"):
        noria.GRPOTrainer(str(tiny), lower_half, arguments(tmp_path), ROWS).beta = 0.1
    assert "no checkpoint" in refusal(resume=True)
    (tmp_path / "checkpoint-1").mkdir()
    transformers.TrainerState().save_to_json(tmp_path / "checkpoint-1/trainer_state.json")
    assert "load its weights as the model" in refusal(resume=True)
