"""What a run needs to go on, as two files that stand alone: the optimizer's state, and which prompts are used up."""

import json
from dataclasses import dataclass
from pathlib import Path

from noria import _core

_TENSORS, _PROMPTS = "noria_state.safetensors", "noria_prompts.json"
_FORMAT_VERSION = 1


def save_state(state: _core.RunState, folder: Path) -> None:
    state.trainer.save_state(folder / _TENSORS)
    used = state.prompts()
    record = {"format_version": _FORMAT_VERSION, "next_prompt": used.next, "open_prompts": sorted(used.open)}
    (folder / _PROMPTS).write_text(json.dumps(record) + "\n", encoding="utf-8")


def has_state(folder: Path) -> bool:
    return (folder / _TENSORS).is_file() and (folder / _PROMPTS).is_file()


@dataclass(frozen=True)
class SavedState:
    folder: Path
    # Otherwise the data begins again.
    skips_used_prompts: bool = True

    @property
    def tensors(self) -> Path:
        return self.folder / _TENSORS

    def use_up_prompts(self, state: _core.RunState) -> None:
        record = json.loads((self.folder / _PROMPTS).read_bytes())
        if record["format_version"] > _FORMAT_VERSION:
            raise _core.BadInput(f"{self.folder} has format version {record['format_version']}; upgrade Noria")
        unused = set(record["open_prompts"])
        for number in range(record["next_prompt"] if self.skips_used_prompts else 0):
            if number not in unused:
                state.consume_prompt(number)
