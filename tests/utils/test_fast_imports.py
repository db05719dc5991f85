import importlib.metadata
import subprocess
import sys

from megarl.utils.fast_imports import packages_distributions

THRESHOLDS = """
import gc
from megarl.utils.fast_imports import speed_up_imports

usual = gc.get_threshold()
speed_up_imports()
import asyncio
assert gc.get_threshold()[0] > 100 * usual[0]
kept = [[] for _ in range(500_000)]
assert gc.get_threshold() == usual
"""


def test_import_names_map_to_the_same_distributions_as_python_says():
    ours, pythons = packages_distributions(), importlib.metadata.packages_distributions()
    assert ours["PIL"] == ["pillow"]
    for mapping in (ours, pythons):
        mapping.pop("__pycache__", None)  # Python's own leaves out the bytecode that has been deleted
    assert ours == pythons


def test_garbage_is_collected_as_usual_again_after_the_imports():
    subprocess.run([sys.executable, "-c", THRESHOLDS], check=True)
