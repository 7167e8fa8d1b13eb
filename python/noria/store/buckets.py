"""From a bucket's URL to the core's bucket."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future

from noria import _core

_RELAY_PART_BYTES = 32 << 20


def open_bucket(url: str) -> _core.Bucket:
    """Raises BadInput for wrong credentials, or for a bucket on the network that does not exist."""
    opened: Future[_core.Bucket] = Future()

    def attempt() -> None:
        try:
            opened.set_result(_open_through_relay(url) if _needs_relay(url) else _core.open_bucket(url))
        except Exception as error:
            opened.set_exception(error)

    # An endpoint that is down is tried for minutes, during which this thread must be free to see Ctrl-C.
    (opener := threading.Thread(target=attempt, daemon=True)).start()
    opener.join()
    return opened.result()


def bucket_environment(url: str) -> dict[str, str]:
    """The variables, secrets among them, with which another machine opens the bucket. HF_TOKEN is not included."""
    return _core.bucket_environment(url) if url.startswith(("s3://", "hf://")) and not _needs_relay(url) else {}


def _needs_relay(url: str) -> bool:
    return url.startswith("hf://") and not _core.has_gateway_keys()


def _open_through_relay(url: str) -> _core.Bucket:
    # Only this user can enter the folder, and so reach the socket. The relay removes it when its input closes.
    folder = tempfile.mkdtemp(prefix="noria-")
    address = os.path.join(folder, "relay")
    relay_end, lifeline = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener, open(relay_end, "rb") as relay_input:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        relay = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "noria.store.hub_relay",
                str(listener.fileno()),
                folder,
                str(_RELAY_PART_BYTES),
            ],
            stdin=relay_input,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            start_new_session=True,
        )
    threading.Thread(target=relay.wait, daemon=True).start()
    return _core.open_relayed_bucket(url, address, _RELAY_PART_BYTES, lifeline)
