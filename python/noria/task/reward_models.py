"""A sequence classifier as a reward. It runs on a thread of its own, on as many waiting groups as make a batch."""

import asyncio
import collections
import copy
import itertools
from collections.abc import Awaitable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.config.settings import Config

_TEXTS_AT_ONCE = 64
# Of one forward pass, with its padding.
_BATCH_TOKENS = 8192


def is_model(reward: object) -> bool:
    """Without importing transformers."""
    return hasattr(reward, "config") and hasattr(reward, "parameters")


class RewardModel:
    """Its score is the first logit for the prompt and the completion together, as in TRL. Call `load` first."""

    def __init__(self, model: Any, tokenizer: Any = None, options: Mapping[str, Any] | None = None) -> None:
        """`model` is an object, or a Hub id or folder that `from_pretrained` reads with these options."""
        self._model, self._tokenizer, self._options = model, tokenizer, dict(options or {})
        self._origin = model if isinstance(model, str) else model.config.name_or_path
        self.__name__ = Path(self._origin).name or type(model).__name__
        self._template_options: dict[str, Any] = {}
        self._waiting: collections.deque[tuple[list[Any], Future[list[float]]]] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "noria-reward-model")

    def load(self, config: Config) -> None:
        import transformers

        self._template_options = config.chat_template_kwargs
        trust = {"trust_remote_code": config.trust_remote_code}
        try:
            if self._tokenizer is None:
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._origin, **trust)
            if isinstance(self._model, str):
                classifier = transformers.AutoModelForSequenceClassification
                self._model = classifier.from_pretrained(self._origin, num_labels=1, **trust | self._options)
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise BadInput(f"cannot load the reward model {self._origin!r} or its tokenizer: {cause}") from None
        if self._device.type == "cpu" and not getattr(self._model, "hf_device_map", None):
            self._model.to(config.device)
        # A tokenizer serves one thread at a time, and this one may be the policy's too.
        self._tokenizer = copy.deepcopy(self._tokenizer)
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        # A decoder scores the last token that is not this one.
        self._model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._model.eval()

    def __call__(self, prompts: list[Any], completions: list[Any]) -> Awaitable[list[float]]:
        scores: Future[list[float]] = Future()
        self._waiting.append(([p + c for p, c in zip(prompts, completions, strict=True)], scores))
        self._thread.submit(self._serve)
        return _awaited(scores)

    @property
    def _device(self) -> Any:
        return next(self._model.parameters()).device

    def _serve(self) -> None:
        calls: list[tuple[list[Any], Future[list[float]]]] = []
        while self._waiting and sum(len(texts) for texts, _ in calls) < _TEXTS_AT_ONCE:
            if (call := self._waiting.popleft())[1].set_running_or_notify_cancel():
                calls.append(call)
        self._answer(calls)

    def _answer(self, calls: list[tuple[list[Any], Future[list[float]]]]) -> None:
        try:
            values = iter(self._score([text for texts, _ in calls for text in texts]))
        except Exception as error:
            # One group's fault, such as a text that is too long, must not cost the others.
            for call in calls:
                if len(calls) > 1:
                    self._answer([call])
                else:
                    call[1].set_exception(error)
            return
        for texts, scores in calls:
            scores.set_result(list(itertools.islice(values, len(texts))))

    def _score(self, texts: list[Any]) -> list[float]:
        import torch

        encoded = [self._tokenizer(self._render(text), add_special_tokens=False) for text in texts]
        scores: dict[int, float] = {}
        for places in _batches([len(each.input_ids) for each in encoded]):
            batch = self._tokenizer.pad([encoded[i] for i in places], padding_side="right", return_tensors="pt")
            with torch.inference_mode():
                logits = self._model(**batch.to(self._device)).logits
            scores.update(zip(places, logits[:, 0].tolist(), strict=True))
        return [scores[place] for place in range(len(texts))]

    def _render(self, text: Any) -> Any:
        if isinstance(text, str):
            return text
        return self._tokenizer.apply_chat_template(text, tokenize=False, **self._template_options)


async def _awaited(scores: Future[list[float]]) -> list[float]:
    return await asyncio.wrap_future(scores)


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """The places of texts of about one length."""
    places = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while places:
        count = max(1, _BATCH_TOKENS // max(1, lengths[places[0]]))
        yield places[:count]
        del places[:count]
