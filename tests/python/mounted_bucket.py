"""A stand-in for hf-mount: a folder that shows a bucket's files late, and one at a time."""

import threading
from pathlib import Path

_PAUSE_S = 0.3


class MountedBucket:
    def __init__(self, files: dict[str, bytes], folder: Path) -> None:
        self._files, self._folder, self._closed = files, folder, threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        shown: set[str] = set()
        while not self._closed.wait(_PAUSE_S):
            files = dict(self._files)
            for key in shown - files.keys():
                (self._folder / key).unlink()
            shown &= files.keys()
            # One file of each folder in a turn, so that an adapter's folder is half filled for a while.
            for key in {Path(key).parent: key for key in sorted(files.keys() - shown, reverse=True)}.values():
                (self._folder / key).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / ".staged").write_bytes(files[key])
                (self._folder / ".staged").rename(self._folder / key)
                shown.add(key)
