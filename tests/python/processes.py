"""Trainers that can be killed, without loading torch anew for each one."""

import multiprocessing

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["noria.run.run", "learners", "families"])
