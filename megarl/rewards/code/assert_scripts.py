"""Prepares a script of asserts: makes sure that they run, and finds what the program must define."""

import ast
import builtins
import collections
import symtable
import sys
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

_PROGRAM_MODULE = "solution"


@dataclass(frozen=True)
class AssertScript:
    source: str
    names: list[str]  # which it takes from the program


def read_script(source: str, entry_point: Any, packages: Collection[str]) -> AssertScript:
    """Raises ValueError if the script cannot run, or could pass without testing the program."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return _prepare(ast.parse(source), entry_point, packages)
    except SyntaxError as error:
        raise ValueError(
            f"the tests are not valid Python: {error.msg} in their line {error.lineno}"
        ) from None


def _prepare(tree: ast.Module, entry_point: Any, packages: Collection[str]) -> AssertScript:
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.ImportFrom) and node.module == _PROGRAM_MODULE)
    ]
    for module in _imported_modules(tree) - sys.stdlib_module_names - {*packages}:
        raise ValueError(f"the tests import {module}, which is not among reward.kwargs.packages")
    tree.body += ast.parse("\n".join(_missing_calls(tree, entry_point))).body
    if not _runs_an_assert(tree):
        raise ValueError("the tests never run an assert, so any program would pass")

    undefined = _undefined_names(symtable.symtable(ast.unparse(tree), "tests", "exec"))
    # The script gets the standard library's helpers itself, or a program could define ones that always agree.
    modules = undefined & sys.stdlib_module_names & _names_before_a_dot(tree)
    containers = undefined & {*collections.__all__}
    names = undefined - modules - containers - {*dir(builtins), "__file__"}
    # Failing any other, the function under test has a built-in's name, as in `assert sum(10, 15) == 6`.
    names = names or undefined & _called_names(tree)
    if not names:
        raise ValueError("the tests use nothing that the program defines")
    if _passes_own_code(tree, names):
        raise ValueError(
            "the tests define a class or pass a function, which the program's process cannot get"
        )
    imports = [f"import {name}" for name in modules] + [
        f"from collections import {name}" for name in containers
    ]
    return AssertScript(f"{'; '.join(imports)}\nexec({ast.unparse(tree)!r})", sorted(names))


def _missing_calls(tree: ast.Module, entry_point: Any) -> list[str]:
    """Returns calls of HumanEval's `check` and of pytest's `test_*`, if the script only defines them."""
    used = _names_in(tree)
    calls = []
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef) or node.name in used:
            continue
        if node.name == "check":
            if not entry_point:
                raise ValueError(
                    "the tests never call check(), and no entry_point names the function to check"
                )
            calls.append(f"check({entry_point})")
        elif node.name.startswith("test"):
            if len(node.args.args) > len(node.args.defaults):
                raise ValueError(f"the tests never call {node.name}(), and it needs arguments")
            calls.append(f"{node.name}()")
    return calls


def _runs_an_assert(tree: ast.Module) -> bool:
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    reached = [node for node in tree.body if node not in definitions.values()]
    for statement in reached:  # which grows
        reached += [definitions.pop(name) for name in _names_in(statement) & definitions.keys()]
        for node in ast.walk(statement):
            if isinstance(node, ast.Assert) or (
                isinstance(node, ast.Attribute) and node.attr.startswith("assert")
            ):
                return True
    return False


def _passes_own_code(tree: ast.Module, names: set[str]) -> bool:
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            return True
        if isinstance(node, ast.Call) and ast.unparse(node.func) in {*names, "candidate"}:  # HumanEval's name
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            if any(
                isinstance(each, ast.Lambda) or getattr(each, "id", "") in functions for each in arguments
            ):
                return True
    return False


def _undefined_names(script: symtable.SymbolTable) -> set[str]:
    used = set()
    scopes = [script]
    for scope in scopes:  # which grows
        scopes += scope.get_children()
        used |= {each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced()}
    return used - {
        each.get_name() for each in script.get_symbols() if each.is_assigned() or each.is_imported()
    }


def _imported_modules(tree: ast.AST) -> set[str]:
    paths = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    paths += [node.module or "." for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {path.partition(".")[0] for path in paths}


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _names_before_a_dot(tree: ast.AST) -> set[str]:
    owners = [node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _called_names(tree: ast.AST) -> set[str]:
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return {function.id for function in called if isinstance(function, ast.Name)}
