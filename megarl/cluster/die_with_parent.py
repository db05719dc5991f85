"""`python -m megarl.cluster.die_with_parent PARENT_PID MODULE ARGS...`: runs a module that dies with its parent."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some signals
        os.execv(sys.executable, [sys.executable, "-m", *sys.argv[2:]])
