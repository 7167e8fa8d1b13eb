"""`noria route`."""

import math
import os
from datetime import timedelta
from typing import Annotated

import typer

from noria._core import BadInput, Router, RouterOptions
from noria.commands.listening import announce_and_wait
from noria.fleet.calls import router_options_with_secrets

_DEFAULTS = RouterOptions()

# The variables of the proxy in TRL's reference deployment. PROXY_BLOCK_SIZE has no counterpart.
_COUNTS = {
    "PROXY_MAX_TRACKED_BLOCKS": "max_tracked_prompts",
    "PROXY_IMBALANCE": "imbalance",
    "PROXY_CONN_LIMIT": "max_upstream_requests",
}
_TIMES = {
    "PROXY_LORA_LOAD_TIMEOUT_S": "load_timeout",
    "PROXY_LORA_RETRY_S": "load_retry",
    "PROXY_STATS_EVERY_S": "stats_interval",
}
# There, 0 means no slack, no limit, no wait and no log.
_IN_PLACE_OF_ZERO = {"imbalance": 1, "max_upstream_requests": _DEFAULTS.max_upstream_requests, "load_retry": 0.001}


def route(
    upstream: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A replica. Repeat it for each one, or list them in UPSTREAM_URLS."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = _DEFAULTS.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, envvar="PROXY_PORT", help="0 takes a free port.")
    ] = _DEFAULTS.port,
    allow_upstream: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Where a replica may be added later, such as 'http://gpu-*:8000'."),
    ] = None,
) -> None:
    """Make several replicas look like one vLLM server.

    Example: noria route --upstream http://10.0.0.5:8000 --upstream http://10.0.0.6:8000
    """
    options = router_options_with_secrets()
    options.host, options.port, options.allowed_upstreams = host, port, allow_upstream or []
    options.upstreams = upstream or _variable("UPSTREAM_URLS").replace(",", " ").split()
    if not options.upstreams:
        raise BadInput("name the replicas with --upstream URL, or in UPSTREAM_URLS with commas between them")
    for name, setting in (_COUNTS | _TIMES).items():
        if _variable(name):
            value = _number(name) or _IN_PLACE_OF_ZERO.get(setting, 0)
            setattr(options, setting, int(value) if name in _COUNTS else timedelta(seconds=value))
    router = Router(options)
    try:
        announce_and_wait(router.url)
    finally:
        router.stop()


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str) -> float:
    try:
        value = float(_variable(name))
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**31 or (name in _COUNTS and not value.is_integer()):
        kind = "a whole number" if name in _COUNTS else "a number of seconds"
        raise BadInput(f"{name} must be {kind} from 0 to {2**31 - 1}, not {_variable(name)!r}")
    return value
