"""Lists the package's lines that no test executes, and counts those that may need a GPU.

    python tools/gpu_lines.py run [pytest arguments]     CI's tests, measured in every process; then the list
    python tools/gpu_lines.py report                     the list again, from all runs since `rm -r .coverage`

A line is a statement, as coverage counts them. One that did not run counts as needing a GPU, unless
- it raises or handles an error, in a function that ran and that does not mention a GPU; or
- `tools/cpu_functions.txt` names its function, with the reason why a CPU could run it.
So a line that nobody has looked at is counted. The exit status is 1 if the count is not under the target.
"""

import ast
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import coverage

ROOT = Path(__file__).parents[1].resolve()
DATA = Path(os.environ.get("MEGARL_COVERAGE", ROOT / ".coverage")).absolute()
TARGET = 60
GPU, ERRORS, LISTED = "may need a GPU", "errors that no test provokes", "listed as not needing a GPU"
_MENTIONS_GPU = re.compile(r"cuda|gpu|nccl|triton|fp8|transformer.engine|apex|deep_?ep", re.IGNORECASE)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Line:
    kind: str
    function: str  # as `path:Class.name`
    number: int
    text: str


def run_tests(arguments: list[str]) -> int:
    DATA.mkdir(exist_ok=True)
    env = os.environ | {"COVERAGE_PROCESS_START": str(ROOT / ".coveragerc"), "MEGARL_COVERAGE": str(DATA)}
    pytest = [sys.executable, "-m", "pytest", "-m", "not slow", *arguments]
    return subprocess.run(pytest, cwd=ROOT, env=env).returncode


def read_measurements() -> coverage.Coverage:
    measured = coverage.Coverage(config_file=ROOT / ".coveragerc", data_file=DATA / "data")
    measured.combine(keep=True)
    journal = defaultdict(set)
    for entry in set((DATA / "journal").read_text(encoding="utf-8").splitlines()):
        path, _, number = entry.rpartition(":")
        journal[path].add(int(number))
    measured.get_data().add_lines(journal)
    return measured


def read_cpu_functions() -> set[str]:
    lines = (ROOT / "tools" / "cpu_functions.txt").read_text(encoding="utf-8").splitlines()
    return {line.split()[0] for line in lines if line.strip() and not line.startswith("#")}


def classify(path: str, source: str, missing: set[int], cpu_functions: set[str]) -> Iterator[Line]:
    """Every one of the missing lines, once."""
    texts, tree = source.split("\n"), ast.parse(source)
    for number in sorted(missing):
        around = _nodes_around(tree, number)
        functions = [node for node in around if isinstance(node, _Function)]
        names = [node.name for node in around if isinstance(node, _Function | ast.ClassDef)]
        function, kind = f"{path}:{'.'.join(names) or '<module>'}", GPU
        if function in cpu_functions:
            kind = LISTED
        elif functions and any(isinstance(node, ast.Raise | ast.ExceptHandler) for node in around):
            body = functions[-1].body[1:] if ast.get_docstring(functions[-1]) else functions[-1].body
            ran = body[0].lineno not in missing
            if ran and not _MENTIONS_GPU.search(ast.unparse(functions[-1])):
                kind = ERRORS
        yield Line(kind, function, number, texts[number - 1].strip())


def _nodes_around(tree: ast.AST, number: int) -> list[ast.stmt | ast.ExceptHandler]:
    """The statements and handlers that hold a line, from the outermost in."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.ExceptHandler)]
    return [node for node in nodes if node.lineno <= number <= (node.end_lineno or 0)]


def report() -> int:
    if not (DATA / "journal").exists():
        sys.exit(f"nothing is measured in {DATA}; start with: python tools/gpu_lines.py run")
    measured, cpu_functions = read_measurements(), read_cpu_functions()
    total, lines = 0, list[Line]()
    for path in sorted((ROOT / "megarl").rglob("*.py")):  # also those that no test imports
        _, statements, _, missing, _ = measured.analysis2(str(path))
        total += len(statements)
        source = path.read_text(encoding="utf-8")
        lines += classify(str(path.relative_to(ROOT)), source, set(missing), cpu_functions)

    by_kind = {kind: [line for line in lines if line.kind == kind] for kind in (ERRORS, LISTED, GPU)}
    for kind, of_kind in by_kind.items():
        print(f"\n== {kind}")
        for function in dict.fromkeys(line.function for line in of_kind):
            print(function)
            for line in of_kind:
                if line.function == function:
                    print(f"{line.number:>8}  {line.text}")
    print(f"\n{len(lines)} of the package's {total} lines did not run:")
    for kind, of_kind in by_kind.items():
        print(f"{len(of_kind):>8}  {kind}")
    return int(len(by_kind[GPU]) >= TARGET)


def main(arguments: list[str]) -> int:
    match arguments:
        case ["run", *pytest_arguments]:
            tests_failed = run_tests(pytest_arguments)
            return report() or tests_failed
        case ["report"]:
            return report()
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
