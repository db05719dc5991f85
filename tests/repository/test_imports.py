"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "megarl"
# Each may import only those before it.
ORDER = [
    "errors",
    "utils",
    *["config", "batch", "algorithms", "chat", "data", "sandbox", "rewards", "envs"],
    *["models", "training", "cluster", "engines", "sync", "metrics", "planning", "rollout", "runs"],
    *["workers", "controller", "checks", "analysis", "cli", "__main__"],
]
NEVER = {
    "algorithms": {"ray", "sglang", "megatron"},
    "models": {"ray", "sglang"},
    "training": {"ray", "sglang", "chat", "data", "sandbox", "rewards", "envs"},
}
PARTS = sorted(path.stem for path in PACKAGE.iterdir() if path.stem not in ("__init__", "__pycache__", "py"))


def imported_by(part):
    """Other parts of megarl, and libraries."""
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from (name.removeprefix("megarl.").partition(".")[0] for name in names)


@pytest.mark.parametrize("part", PARTS)
def test_a_package_imports_only_those_below_it(part):
    above = set(ORDER[max(2, ORDER.index(part) + 1) :])  # errors and utils are one layer
    assert set(imported_by(part)) & (above | NEVER.get(part, set())) == set()
