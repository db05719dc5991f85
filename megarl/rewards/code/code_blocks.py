"""Finds the program in a response, and adds what the public benchmarks' testers give every program.

The text is only searched, never parsed: a program can be made to crash Python's parser.
"""

import builtins
import importlib
import re
import textwrap
from collections.abc import Collection

from megarl.chat.thinking import after_thinking

_BLOCK = re.compile(
    r"```++[ \t]*+(\w*+)[^\n`]*+\n(.*?)(^[ \t]*+```++|```[ \t\r]*+(?=$|<)|\Z)", re.DOTALL | re.MULTILINE
)
_PYTHON_LABELS = ("python", "python3", "py")
_DEFINITION = re.compile(r"\b(?:def|class) ++(\w++)")
_BARE_NAME = re.compile(r"(?<![\w.])\w++")
# LeetCode's problems use these modules and their names without importing them. A later module wins a clash.
_IMPLIED_MODULES = (
    *("string", "re", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "sys", "typing"),
)
_SETUP = """\
__import__("sys").setrecursionlimit(10**6)
getattr(__import__("sys"), "set_int_max_str_digits", int)(0)
"""


def _implied_imports() -> dict[str, str]:
    imports = {}
    for name in _IMPLIED_MODULES:
        module = importlib.import_module(name)
        for member in getattr(module, "__all__", dir(module)):
            is_types_alias = name == "typing" and member in imports  # such as typing.Counter
            if not (member.startswith("_") or hasattr(builtins, member) or is_types_alias):
                imports[member] = f"from {name} import {member}"
    return imports | {name: f"import {name}" for name in _IMPLIED_MODULES}


_IMPLIED_IMPORTS = _implied_imports()


def find_program(response: str, *, truncated: bool, names: Collection[str] = ()) -> str:
    """Returns the last Python block after the thinking, or "" if the response has no program.

    A block that defines one of `names` wins over later ones, which often only show how to call it. An answer
    without any block is taken whole.
    """
    answer = after_thinking(response) or ""
    blocks = _BLOCK.findall(answer)
    if not blocks:
        return "" if truncated else textwrap.dedent(answer).strip()
    finished = [(label.lower(), code) for label, code, fence in blocks if fence or not truncated]
    programs = [code for label, code in finished if label in _PYTHON_LABELS]
    programs = programs or [code for label, code in finished if not label]
    programs = [code for code in programs if {*_DEFINITION.findall(code)} & {*names}] or programs
    return textwrap.dedent(programs[-1]).strip() if programs else ""


def with_setup(program: str) -> str:
    """Returns code that runs the program with deep recursion, long integers, and the imports it implies."""
    mentioned = sorted({*_BARE_NAME.findall(program)} & _IMPLIED_IMPORTS.keys())
    # A server's Python may be older than this one, and lack a name.
    imports = "".join(f"try: {_IMPLIED_IMPORTS[name]}\nexcept ImportError: pass\n" for name in mentioned)
    return f"{_SETUP}{imports}exec(compile({program!a}, 'solution.py', 'exec', dont_inherit=True))\n"
