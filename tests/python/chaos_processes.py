"""Noria's commands as processes that start at once, since they are forked from one that has loaded torch."""

import os
import sys

from ports import free_port
from processes import PROCESSES
from rank_processes import rank_environment

from noria import cli


def _run(arguments, environment, log):
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    sys.argv = ["noria", *arguments]
    cli.main()


def start(arguments, environment, log):
    log.touch()
    process = PROCESSES.Process(target=_run, args=([*map(str, arguments)], environment, log))
    process.start()
    return process


def start_ranks(count, arguments, environment, log):
    """As torchrun does, but with no agent that ends the others when one dies."""
    port = free_port()
    return [start(arguments, environment | rank_environment(rank, count, port), log) for rank in range(count)]


def end(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
