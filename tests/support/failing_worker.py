"""A worker that fails on request."""

import os
import signal
import time


class FailingWorker:
    def act(self, how):
        print(f"about to {how}")
        if how == "raise":
            raise ValueError("bad luck")
        if how != "wait":
            os.kill(os.getpid(), signal.SIGKILL if how == "die" else signal.SIGSTOP)
        time.sleep(60)

    def check_sender(self):
        pass

    def pid(self):
        return os.getpid()
