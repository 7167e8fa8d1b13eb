"""What a supervised run trains on and is measured on: its rows as groups for a `Batch`."""

from collections.abc import Iterable

from noria._core import BadInput
from noria.models.description import describe
from noria.task.data import Example
from noria.task.demonstrations import Unanswered
from noria.task.inputs import Inputs
from noria.task.task import demonstration_form
from noria.task.text import TooLong
from noria.task.turn_tokens import Turn, TurnTokens

# Trained tokens, a placeholder for each one's logprob, the advantage, and the tokens that are only read.
_Sample = tuple[list[int], list[float], float, list[tuple[int, list[int]]]]
# One row. It has several samples only where its template rewrites history.
Lesson = tuple[list[int], list[_Sample]]
_ROWS_CHECKED_AHEAD = 1024


class _NoAnswer(BadInput):
    """A row with nothing to train on."""


class Lessons:
    def __init__(self, inputs: Inputs) -> None:
        """Checks the first training rows and all held-out ones, and adds to the inputs' notes."""
        config = inputs.config
        self._inputs, self._context = inputs, inputs.text.context
        self._forms = {name: demonstration_form(own) for name, own in config.parts().items()}
        stops = describe(inputs.model.folder, config.trust_remote_code).eos_tokens
        self._turns = TurnTokens(inputs.text, [*stops, *config.generation_kwargs.stop_token_ids])

        ahead = min(len(inputs.prompts.dataset), _ROWS_CHECKED_AHEAD)
        self._usable((inputs.prompts[number] for number in range(ahead)), f"the first {ahead} training rows")
        self.held_out: list[Lesson] = []
        if rows := inputs.held_out_rows:
            examples = (rows[index] for index in range(len(rows)))
            self.held_out = self._usable(examples, f"the {len(rows)} held-out rows", may_only_ask=bool(inputs.held_out))
        if ends := sorted(self._turns.other_ends):
            names = ", ".join(inputs.text.tokenizer.convert_ids_to_tokens(ends))
            inputs.notes.append(
                f"answers are trained to end with {names}, at which this model's replicas do not stop; "
                f"to sample from the result, set generation_kwargs = {{stop_token_ids = {ends}}}"
            )

    def __getitem__(self, number: int) -> Lesson:
        """By its place in the run's order. Throws BadInput for a row that cannot be trained on."""
        return self._encode(self._inputs.prompts[number])

    def _encode(self, example: Example) -> Lesson:
        try:
            match self._forms[example.part].demonstration_of(example):
                case (str(prompt), str(completion)):
                    turns = [self._turns.of_text(prompt, completion)]
                case (list(history), list(answers)):
                    turns = list(self._turns.of_chat(history, answers, self._inputs.text.template_options(example)))
        except Unanswered as error:
            raise _NoAnswer(f"{example.origin}: {error}") from None
        except Exception as error:
            raise BadInput(f"{example.origin}: cannot be trained on: {error}") from None
        if not turns:
            raise _NoAnswer(f"{example.origin}: it has no answer of the assistant's")
        if (length := max(len(read) + len(trained) for read, trained in turns)) > self._context:
            raise TooLong(f"{example.origin}: its {length} tokens do not fit the model's context of {self._context}")
        return [], _samples_of(turns)

    def _usable(self, examples: Iterable[Example], which: str, may_only_ask: bool = False) -> list[Lesson]:
        lessons, skipped = [], []
        for example in examples:
            try:
                lessons.append(self._encode(example))
            except (TooLong, _NoAnswer) as error:
                if not (may_only_ask and isinstance(error, _NoAnswer)):
                    skipped.append(str(error))
        if not lessons and not may_only_ask:
            raise BadInput(f"none of {which} can be used: {skipped[0]}")
        if skipped:
            self._inputs.notes.append(f"skipping {len(skipped)} of {which}, such as {skipped[0]}")
        return lessons


def trained_lengths(lessons: Iterable[Lesson]) -> list[int]:
    return [sum(len(sample[0]) for sample in samples) for _, samples in lessons]


def _samples_of(turns: list[Turn]) -> list[_Sample]:
    """A turn joins the one before if it reads that as it was trained."""
    samples: list[_Sample] = []
    seen: list[int] = []
    for read, trained in turns:
        if not samples or read[: len(seen)] != seen:
            samples.append(([], [], 1.0, []))
            seen = []
        tokens, logprobs, _, insertions = samples[-1]
        insertions.append((len(tokens), read[len(seen) :]))
        tokens += trained
        logprobs += [0.0] * len(trained)
        seen = read + trained
    return samples
