"""`python -m ... FOLDER NAME...`: the doctor's checks of libraries, with torch for the compiled kernels."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

from tests.support import transformer_engine_on_cpu

transformer_engine_on_cpu.activate()  # also in spawned ranks, which import this module again
transformer_engine_on_cpu.set_apex(True)

from megarl.checks.doctor import child, kernel_checks, tiny_inputs, update_checks  # noqa: E402
from megarl.config import load_config  # noqa: E402
from megarl.errors import RunError  # noqa: E402

# Under Triton's interpreter, Transformer Engine's permutation takes its time over each token.
tiny_inputs.rollouts = functools.partial(tiny_inputs.rollouts, prompt=2, response=2)


def one_rank_in_place(count, function, *args):
    """Saves importing everything again for each check."""
    return function(0, *args) if count == 1 else child.in_new_processes(count, function, *args)


def adam_that_never_steps(config, folder):
    """The gradients are right, and only the second update can show that the step was not taken."""
    step = "megatron.core.optimizer.cpu_offloading.HybridDeviceOptimizer.step"
    with mock.patch(step, lambda *_: None):
        return update_checks.cpu_adam(config, folder)


def cudnn_attention(config, folder):
    """With DeepSeek's heads, whose keys and values differ in size."""
    with mock.patch.object(kernel_checks, "on_gpu", lambda: True):
        found = kernel_checks.packed_attention(load_config("cluster/deepseek-v3-grpo", []), folder)
    assert found.startswith("cuDNN attention for 32 heads of 192 and 128"), found
    return found


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    update_checks.in_new_processes = one_rank_in_place
    for name in sys.argv[2:]:
        check = globals().get(name) or getattr(update_checks, name)
        try:
            print("ok", name, check(None, Path(sys.argv[1], name)))
        except RunError as error:
            print("FAILED", name, error)
