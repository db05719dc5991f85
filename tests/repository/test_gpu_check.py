import subprocess
import sys

import pytest

from tests.support.workers import ROOT

pytestmark = pytest.mark.workers


@pytest.mark.long
def test_the_gpu_check_passes_on_this_machine():
    result = subprocess.run([sys.executable, ROOT / "tools" / "gpu_check.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == 20 and "MFU" in result.stdout
