"""The replicas that a run starts on its own machine."""

import functools
import itertools
import logging
import time
from collections.abc import Sequence

from noria._core import BadInput, Error
from noria.config.settings import Config
from noria.fleet.calls import Endpoint
from noria.fleet.engines import choose_engine, why_not_vllm
from noria.fleet.placement import Place, place_replicas
from noria.fleet.process import ServerProcess
from noria.machine.cards import Card, find_cards
from noria.machine.devices import card_index, choose_device
from noria.store.hub import ModelFiles
from noria.vllm.installation import has_vllm_for_a_gpu, suits_vllm

_logger = logging.getLogger("noria")

# Its first start compiles the model.
_VLLM_START_S = 1200.0
_QUESTION_PAUSE_S = 5.0


def serve_arguments(config: Config, model: str, engine: str | None, device: str) -> list[str]:
    """The `noria serve` command that this run needs, without an address."""
    # vLLM is faster with no slots at all.
    slots = config.adapter_slots if config.use_peft or engine not in ("vllm", "auto") else 0
    return [
        "serve",
        model,
        f"--bucket={config.bucket_url}",
        f"--device={device}",
        *{True: ["--bf16"], False: ["--no-bf16"], None: []}[config.bf16],
        *([f"--threads={config.threads}"] if config.threads else []),
        *([f"--engine={engine}"] if engine else []),
        *(["--load-in-4bit"] if config.load_in_4bit else []),
        *(["--trust-remote-code"] if config.trust_remote_code else []),
        *(["--return-sampling-mask"] if config.truncates else []),
        *(f"--lora-target-module={name}" for name in _targets(config) if engine in (None, "auto")),
        f"--served-model-name={config.model}",
        f"--max-lora-rank={config.lora_r}",
        f"--max-loras={slots}",
        *([f"--kv-cache-gib={config.kv_cache_gib}"] if config.kv_cache_gib else []),
    ]


def engine_wanted(config: Config) -> str | None:
    """`auto` is left only where the machine may choose vLLM. None leaves the choice between the other two."""
    is_open = config.replica_engine != "auto" or suits_vllm(config.device, config.bf16)
    return config.replica_engine if is_open else None


def _targets(config: Config) -> list[str]:
    targets = config.lora_target_modules
    return targets if config.use_peft and isinstance(targets, list) else []


def start_timeout_s(config: Config, engine: str) -> float:
    is_default = "server_timeout" not in config.model_fields_set
    return _VLLM_START_S if engine == "vllm" and is_default else config.server_timeout


class LocalReplicas:
    """For the thread that starts them."""

    def __init__(self, config: Config, model: ModelFiles, key: str) -> None:
        self._config, self._model, self._key = config, model, key
        self.processes: list[ServerProcess] = []
        self.urls: list[str] = []
        # The longest prompt and completion that every one takes.
        self.context = 0
        # For the user.
        self.notes: list[str] = []
        self._next_question = 0.0

    def start(self, count: int, ranks: int) -> None:
        """`ranks` of the trainer are on this machine, and have loaded their weights."""
        device, engine = choose_device(self._config.device), engine_wanted(self._config)
        cards = cards_for(device, ranks)
        weight_bytes = sum(file.stat().st_size for file in self._model.folder.glob("model*.safetensors"))
        places = place_replicas(count, device, ranks, cards, weight_bytes)
        obstacle = why_not_vllm(self._model.folder, self._config.load_in_4bit)
        if engine == "vllm" and obstacle:
            raise BadInput(f'vLLM cannot serve {self._model.name}: {obstacle}; leave replica_engine at "auto"')
        if engine == "auto" and cards and not obstacle and has_vllm_for_a_gpu():
            try:
                return self._start_all("vllm", places)
            except Error as error:
                logs = self._config.output_dir / "logs"
                _logger.warning("using another engine, because vLLM did not start: %s (see %s)", error, logs)
                self.close()
        if engine == "vllm":
            return self._start_all(engine, places)
        config = self._config
        chosen, explained = choose_engine(
            config.replica_engine,
            self._model,
            [] if self._model.adapter else _targets(config),
            device=places[0].device,
            load_in_4bit=config.load_in_4bit,
            trust_remote_code=config.trust_remote_code,
        )
        self._start_all(chosen, places)
        if config.replica_engine == "auto":
            self.notes.insert(0, f"replicas run {explained}")
        return None

    def refusal_of_all(self) -> str | None:
        """Why none can take the bucket's newest version, if waiting will not help. It asks them only now and then."""
        if time.monotonic() < self._next_question:
            return None
        self._next_question = time.monotonic() + _QUESTION_PAUSE_S
        try:
            for url in self.urls:
                follower = Endpoint(url, self._key, timeout_s=1).get("/server_info").json().get("follower") or {}
                if not follower.get("incompatible"):
                    return None
        except Error:
            return None
        return f"the replicas cannot take the trainer's weights: {follower['error']}"

    def close(self) -> None:
        while self.processes:
            self.processes.pop().close()

    def _start_all(self, engine: str, places: list[Place]) -> None:
        config, timeout_s = self._config, start_timeout_s(self._config, engine)
        urls: list[str] = []
        waves = _waves(places) if engine == "vllm" else [places]
        for wave in waves:
            deadline = time.monotonic() + timeout_s
            for place in wave:
                name = f"replica-{len(self.processes)}"
                arguments = functools.partial(self._arguments, engine, place, len(places))
                log = config.output_dir / "logs" / f"{name}.log"
                self.processes.append(ServerProcess(name, arguments, log, timeout_s, {"NORIA_API_KEY": self._key}))
            urls += [process.wait_for_url(deadline) for process in self.processes[len(urls) :]]
        self.context = min(
            Endpoint(url, self._key).get("/v1/models").json()["data"][0]["max_model_len"] for url in urls
        )
        self.urls = urls
        self.notes = [
            f"replica-{index} runs the {engine} engine in {place.share:.0%} of {place.device}"
            for index, place in enumerate(itertools.chain(*waves))
            if place.share
        ]

    def _arguments(self, engine: str, place: Place, count: int) -> list[str]:
        arguments = serve_arguments(self._config, str(self._model.folder), engine, place.device)
        if self._model.tokenizer != self._model.folder:
            arguments.append(f"--tokenizer={self._model.tokenizer}")
        if place.share:
            arguments.append(f"--gpu-memory-utilization={place.share}")
        elif place.device == "cpu" and engine != "vllm":
            arguments.append(f"--colocated-replicas={count}")
        elif not self._config.kv_cache_gib:
            # It would otherwise take nearly all of a memory that it shares with the trainer.
            arguments.append("--kv-cache-gib=1.0")
        if self.context:
            # One that is started again may find less memory, and must still take the run's prompts.
            arguments.append(f"--max-model-len={self.context}")
        return arguments


def cards_for(device: str, ranks: int) -> list[Card]:
    """A run that names its cards touches no other."""
    if (first := card_index(device)) is not None:
        return find_cards(range(first, first + max(ranks, 1)))
    return find_cards() if device == "cuda" else []


def _waves(places: Sequence[Place]) -> list[list[Place]]:
    """One for each card at a time. vLLM measures its needs by the card's free memory, which a neighbour changes."""
    waves: list[list[Place]] = [[] for _ in places]
    for index, place in enumerate(places):
        waves[places[:index].count(place) if place.share else 0].append(place)
    return list(filter(None, waves))
