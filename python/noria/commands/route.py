"""`noria route`."""

from typing import Annotated

import typer

from noria._core import Router, RouterOptions
from noria.commands.listening import announce_and_wait

_DEFAULTS = RouterOptions()


def route(
    upstream: Annotated[list[str], typer.Option(metavar="URL", help="A replica. Repeat it for each one.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = _DEFAULTS.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = _DEFAULTS.port,
) -> None:
    """Make several replicas look like one vLLM server."""
    options = RouterOptions()
    options.upstreams, options.host, options.port = upstream, host, port
    router = Router(options)
    try:
        announce_and_wait(router.url)
    finally:
        router.stop()
