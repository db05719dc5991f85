"""Imports point one way, and Megatron and Transformer Engine are imported in few places."""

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
    "algorithms": {"ray", "sglang"},
    "models": {"ray", "sglang"},
    "training": {"ray", "sglang", "chat", "data", "sandbox", "rewards", "envs"},
}
# The only folders and files that may import these libraries, even inside a function.
ALLOWED_IN = {
    "megatron": ("models/mcore/", "training/mcore/"),
    "transformer_engine": ("training/kernels/cudnn_attention.py",),
}
PARTS = sorted(path.stem for path in PACKAGE.iterdir() if path.stem not in ("__init__", "__pycache__", "py"))


def imports_of(path):
    """The packages of megarl and the libraries that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.removeprefix("megarl.").partition(".")[0] for name in names)


def imported_by(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        yield from imports_of(path)


@pytest.mark.parametrize("part", PARTS)
def test_a_package_imports_only_those_below_it(part):
    above = set(ORDER[max(2, ORDER.index(part) + 1) :])  # errors and utils are one layer
    assert set(imported_by(part)) & (above | NEVER.get(part, set())) == set()


@pytest.mark.parametrize("library", ALLOWED_IN)
def test_a_training_library_is_imported_only_where_it_is_allowed(library):
    importers = [str(p.relative_to(PACKAGE)) for p in PACKAGE.rglob("*.py") if library in imports_of(p)]
    assert importers
    assert [path for path in importers if not path.startswith(ALLOWED_IN[library])] == []
