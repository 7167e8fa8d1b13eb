"""Training tokens per second and MFU on one GPU, beside transformers and PEFT.

The model has Qwen2.5-1.5B's shape and random bf16 weights, and the adapter has rank 8 on all linear layers. A step is
32k tokens with the optimizer's update. Each micro-batch is a prompt of 256 tokens and its 8 completions. Every side
gets the same samples, and its MFU counts the tokens that it computes: for the peers, that is each prompt 8 times.
"""

# The engine sets variables that torch reads as it loads.
import noria.engine  # noqa: F401

# isort: split
import argparse
import itertools
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from gpu_profile import profile_kernels
from gpu_setup import benchmarking, make_parser, positive, record_ratios
from noria.check.device import Device, Peak
from noria.check.random_model import RandomModel
from noria.check.shapes import Work
from noria.check.training_speed import GROUP_SIZE, Batch, Training

PEERS = {"none": [], "eager": ["eager"], "compiled": ["compiled"], "all": ["eager", "compiled"]}
# Past this, a micro-batch's activations do not fit in 80 GB.
MICRO_BATCH_TOKENS = 24576
# Two sides in bf16 differ by much less. Gradients with nothing in common differ by 1.4.
TOLERANCES = {"loss": 0.02, "grad_norm": 0.05, "gradient": 0.25}


@dataclass
class Contest:
    """One batch, and what each side has made of it."""

    model: RandomModel
    device: Device
    batch: Batch
    peak: Peak
    steps: int
    sides: dict[str, dict[str, Any]] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)

    def run_noria(self, keep_gradients: bool) -> None:
        training = Training(self.model, self.device, self.batch)
        if keep_gradients:
            self.gradients = training.gradients()
        first = training.step()
        found = self._figures("Noria", self.batch.work_as_trees(), training.step_seconds(self.steps), first)
        self.sides["noria"] = found | {"checkpointed_frac": first["batch/checkpointed_frac"]}

    def run_peer(self, peer: Any, kind: str, micro_batches: list[int] | None) -> None:
        """Keeps the best micro-batch. Each would take a compilation of its own, so the compiled peer tries one."""
        if kind == "compiled" and "eager" in self.sides and not micro_batches:
            micro_batches = [self.sides["eager"]["micro_batch"]]
        tried = []
        for size in micro_batches or self._micro_batches():
            try:
                tried.append(self._try_peer(peer, kind, size))
            except torch.OutOfMemoryError:
                self._say(f"PEFT, {kind}, {size} samples", "is out of memory")
            self.device.release_memory()
            if tried and kind == "compiled" and not micro_batches:
                break
        if tried:
            self.sides[kind] = min(tried, key=lambda found: found["step_s"])

    def _micro_batches(self) -> list[int]:
        """The three largest that may fit and that divide the step evenly, largest first."""
        samples, tokens = self.batch.micro_batches * GROUP_SIZE, self.batch.prompt_tokens + self.batch.completion_tokens
        sizes = (2**power for power in range(10, 0, -1))
        return [*(size for size in sizes if samples % size == 0 and size * tokens <= MICRO_BATCH_TOKENS), 1][:3]

    def _try_peer(self, peer: Any, kind: str, size: int) -> dict[str, Any]:
        from noria.check.reference import relative_error

        step = peer.begin(self.batch.groups(self.model), size, compiled=kind == "compiled")
        first, ours = step(), self.sides["noria"]
        differences = {name: abs(ours[name] / first[name] - 1) for name in ("loss", "grad_norm")}
        differences["gradient"] = relative_error(self.gradients, peer.gradients())
        seconds = statistics.median(self.device.seconds(step) for _ in range(self.steps))
        found = self._figures(f"PEFT, {kind}, {size} samples", self.batch.work_as_sequences(), seconds, first)
        return found | {"micro_batch": size, "differences": differences}

    def _figures(self, label: str, work: Work, seconds: float, first: dict[str, float]) -> dict[str, Any]:
        rate, mfu = work.tokens / seconds, self.model.shape.training_flops(work) / seconds / self.peak.per_s
        loss, norm = first["loss"], first["grad_norm"]
        speed = f"{seconds:7.3f} s a step {rate:9,.0f} tokens/s  MFU {mfu:5.1%}"
        self._say(label, f"{speed}  first loss {loss:.4f}, gradient norm {norm:.4g}")
        return {"step_s": seconds, "tokens_per_s": rate, "mfu": mfu, "loss": loss, "grad_norm": norm}

    def _say(self, label: str, text: str) -> None:
        print(f"micro-batches of {self.batch.micro_batch_tokens:<6}{label:<28}{text}", flush=True)


def run_peers(
    model: RandomModel, device: Device, contests: list[Contest], kinds: list[str], micro_batches: list[int] | None
) -> list[str]:
    """Returns what is wrong."""
    from peft_peer import PeftPeer

    peer, failures = PeftPeer(model, device), []
    for kind, contest in itertools.product(kinds, contests):
        contest.run_peer(peer, kind, micro_batches)
        title = f"in micro-batches of {contest.batch.micro_batch_tokens}, the {kind} peer"
        if kind not in contest.sides:
            failures.append(f"{title} ran out of memory at every size; give a smaller --micro-batches")
            continue
        differences = contest.sides[kind]["differences"]
        print("  Noria differs from it by " + ", ".join(f"{v:.2%} in {k}" for k, v in differences.items()), flush=True)
        failures += [f"{title}'s {k} differs by {v:.1%}" for k, v in differences.items() if not v <= TOLERANCES[k]]
    return failures


def parse_arguments() -> tuple[argparse.Namespace, list[Batch]]:
    parser = make_parser(__doc__)
    parser.add_argument("--peers", choices=PEERS, help="By default all, or eager with --small.")
    parser.add_argument(
        "--token-budgets", type=positive, nargs="+", metavar="TOKENS", help="By default 4096 and 16384."
    )
    parser.add_argument("--micro-batches", type=positive, nargs="+", metavar="SAMPLES", help="What each peer tries.")
    parser.add_argument("--steps", type=positive, default=3, help="Timed steps, after one to warm up.")
    parser.add_argument("--peak-tflops", type=positive, help="Dense bf16. By default the datasheet's, or measured.")
    arguments = parser.parse_args()
    arguments.peers = arguments.peers or ("eager" if arguments.small else "all")
    step, prompt, budgets = (160, 16, [80]) if arguments.small else (32768, 256, [4096, 16384])
    budgets = list(dict.fromkeys(arguments.token_budgets or budgets))
    if min(budgets) < prompt + GROUP_SIZE:
        parser.error(
            f"a micro-batch needs at least {prompt + GROUP_SIZE} tokens, for its prompt and {GROUP_SIZE} completions"
        )
    return arguments, [Batch(max(1, step // tokens), tokens, prompt) for tokens in budgets]


def main() -> None:
    arguments, batches = parse_arguments()
    kinds = PEERS[arguments.peers]
    with benchmarking(arguments) as (model, device, results):
        peak = Peak(arguments.peak_tflops * 1e12, "given") if arguments.peak_tflops else device.peak_flops()
        print(f"{model.shape.name} on {device.hardware}, whose peak is {peak.per_s / 1e12:.3g} TFLOP/s ({peak.source})")
        contests = {batch.micro_batch_tokens: Contest(model, device, batch, peak, arguments.steps) for batch in batches}
        results |= {"peak_flops_per_s": peak.per_s, "peak_source": peak.source}
        results["token_budgets"] = {tokens: contest.sides for tokens, contest in contests.items()}
        for contest in contests.values():
            contest.run_noria(keep_gradients=bool(kinds))
            device.release_memory()
        if kinds:
            results["failures"] += run_peers(model, device, list(contests.values()), kinds, arguments.micro_batches)
        if not results["failures"]:
            ratios = {}
            for tokens, sides in results["token_budgets"].items():
                ratios[f"train_mfu_{tokens}"] = sides["noria"]["mfu"]
                for kind in kinds:
                    ratios[f"train_vs_{kind}_peft_{tokens}"] = sides[kind]["step_s"] / sides["noria"]["step_s"]
            record_ratios(arguments, device, ratios)
        if arguments.profile:
            results["profiles"] = {batch.micro_batch_tokens: profile(model, device, batch) for batch in batches}


def profile(model: RandomModel, device: Device, batch: Batch) -> dict[str, Any]:
    device.release_memory()
    training, title = Training(model, device, batch), f"A micro-batch of {batch.micro_batch_tokens} tokens"
    training.step()
    return profile_kernels(
        title, training.step, device, passes=batch.micro_batches, layers=model.shape.layers, shown=25
    )


if __name__ == "__main__":
    main()
