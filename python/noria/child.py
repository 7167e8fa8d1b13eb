"""`python -m noria.child PARENT_PID ARGS...` runs `noria ARGS...`, and dies when that parent does, however it ends."""

import ctypes
import os
import signal
import sys

from noria.cli import main

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # The parent may have died before that call.
    if os.getppid() == int(sys.argv.pop(1)):
        main()
