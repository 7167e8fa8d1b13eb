"""Python's side of a call from one of the core's threads."""

from collections.abc import Callable, Iterable, Iterator

from noria._core import BadInput, Call, Corrupt, Error, NotFound, Retryable

_KINDS = {
    "NotFound": (NotFound, FileNotFoundError),
    "Retryable": (Retryable, ConnectionError, TimeoutError),
    "BadInput": (BadInput, PermissionError),
    "Corrupt": (Corrupt,),
}


class RetryAfter(Retryable):
    """A passing fault, after which the service has asked for a pause."""

    def __init__(self, problem: str, seconds: float) -> None:
        super().__init__(problem)
        self.seconds = seconds


def serve(call: Call, answer: Callable[[list[str], Iterator[bytes]], Iterable[bytes]]) -> None:
    """`answer` gets the request and what the core sends. Each call has a thread of its own, which may be abandoned."""
    try:
        for piece in answer(call.request, iter(call.read, b"")):
            call.write(bytes(piece))
    except BaseException as error:
        kind = next((kind for kind, classes in _KINDS.items() if isinstance(error, classes)), "Error")
        problem = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        pause_s = error.seconds if isinstance(error, RetryAfter) else 0
        call.fail(kind, problem.encode(errors="replace").decode(), pause_s)


def fields(texts: Iterable[str]) -> list[bytes]:
    """An answer that is a list of strings."""
    return ["".join(f"{text}\0" for text in texts).encode(errors="replace")]
