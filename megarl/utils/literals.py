"""Parses a list or dict that was saved as text: as JSON, or as pandas writes it into a CSV cell.

pandas writes Python's notation, with NumPy's arrays in it, which `ast.literal_eval` alone would refuse.
"""

import ast
import json
import math
import re
import reprlib
from typing import Any

# NumPy prints no comma between the dicts of an array. Strings are matched too, so that they stay unchanged.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
_NUMPY_CALL = re.compile(r"array|np\.(str_|bool_?|u?int\d+|float\d+)")


class _WithoutNumpy(ast.NodeTransformer):
    """Rewrites `array([1, nan], dtype=...)`, as pandas prints a list from Parquet, to a plain list."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_numpy = len(node.args) == 1 and _NUMPY_CALL.fullmatch(ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpy else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(getattr(math, node.id)) if node.id in ("nan", "inf") else node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value is Ellipsis:
            raise _ElidedArray(
                "NumPy shortened a list with '...' when the file was saved; save it as Parquet"
            )
        return node


class _ElidedArray(ValueError):
    pass


def parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        source = _STRING_OR_GAP.sub(lambda match: match[1] or ", ", text.strip())
    try:
        return ast.literal_eval(_WithoutNumpy().visit(ast.parse(source, mode="eval")))
    except _ElidedArray:
        raise
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise ValueError(f"{reprlib.repr(text)} starts as JSON but is broken") from None
