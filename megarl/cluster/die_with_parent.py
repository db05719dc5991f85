"""Runs a Python module in a process that the kernel kills when its parent ends, even by SIGKILL.

Usage: `python -m megarl.cluster.die_with_parent PARENT_PID MODULE ARGS...`
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):  # otherwise the parent has already ended
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block some signals
        os.execv(sys.executable, [sys.executable, "-m", *sys.argv[2:]])
