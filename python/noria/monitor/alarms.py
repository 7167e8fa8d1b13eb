"""Naming the faults of a run's learning while it goes on."""

from pathlib import Path

from noria.report.learning import Fault, faults
from noria.report.run_log import RunReader

_FEWEST_STEPS_BETWEEN, _MOST_STEPS_BETWEEN = 4, 100
_LONGEST_PATIENCE = 200


class Alarms:
    """Reads the run's own log, so a resumed run is judged from its first step."""

    def __init__(self, folder: Path, max_steps: int) -> None:
        self._reader = RunReader(folder)
        self._max_steps, self._next_step = max_steps, 0
        self._named: set[str] = set()

    def new_faults(self, step: int, has_evaluated: bool = False) -> list[Fault]:
        """Each is given once. The last step's are left to the closing verdict."""
        if step >= self._max_steps or (step < self._next_step and not has_evaluated):
            return []
        self._next_step = step + min(max(step // 20, _FEWEST_STEPS_BETWEEN), _MOST_STEPS_BETWEEN)
        is_early = step < min(0.75 * self._max_steps, _LONGEST_PATIENCE)
        found = [fault for fault in faults(self._reader.read()) if not (is_early and fault.is_provisional)]
        new = [fault for fault in found if fault.name not in self._named]
        self._named.update(fault.name for fault in new)
        return new
