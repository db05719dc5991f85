"""Reads a row's tests, in the forms that the public data sets have. A bad one raises ValueError."""

import base64
import io
import json
import pickle
import re
import reprlib
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from megarl.rewards.code.assert_scripts import AssertScript, read_script
from megarl.utils.literals import parse_literal

# Keys of an answer that hold its tests.
_INNER_KEYS = ("input_output", "assert_case", "test_list", "test", "tests", "functional", "pytest")
_SETUP_KEYS = ("test_imports", "test_setup_code")  # MBPP's
_COMPRESSED = re.compile(r"eJ[A-Za-z0-9+/]{16,}={0,2}")  # zlib's header in base64
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class StdinCase:
    stdin: str
    expected: str


@dataclass(frozen=True)
class CallCase:
    function: str
    arguments: list[Any]
    accepted: list[Any]  # results that count as right


type Case = StdinCase | CallCase | AssertScript


def read_cases(ground_truth: Any, columns: Mapping[str, Any], packages: Collection[str]) -> list[Case]:
    """`columns` are the row's others, where some data sets keep the function's name or the tests' setup."""
    tests = _parse(ground_truth)
    fields = {**columns, **tests} if isinstance(tests, dict) else columns
    if isinstance(tests, dict) and (inner := [tests[key] for key in _INNER_KEYS if tests.get(key)]):
        return read_cases(inner[0], fields, packages)
    match tests:
        case {"inputs": list(inputs), "outputs": list(outputs)} | {
            "input": list(inputs),
            "output": list(outputs),
        }:
            return _pair_up(inputs, outputs, _function_name(fields))
        case [dict(first), *_] if all(
            isinstance(each, dict) and {"input", "output"} <= {*each} for each in tests
        ):
            function = _function_name(first) or _function_name(fields)
            if not function and (
                first.get("testtype") == "functional" or first.get("type") == "function_call"
            ):
                raise ValueError("the tests call a function, but neither fn_name nor func_name names it")
            return _pair_up([each["input"] for each in tests], [each["output"] for each in tests], function)
        case str() | [str(), *_]:
            script = "\n".join(
                [*(_join_lines(fields.get(key) or "") for key in _SETUP_KEYS), _join_lines(tests)]
            )
            return [read_script(script.lstrip("\n"), fields.get("entry_point"), packages)]
    raise ValueError(
        'the code reward needs {"inputs": [...], "outputs": [...]} or asserts as the answer, '
        f"not {reprlib.repr(ground_truth)}; data.answer_key names another column"
    )


def _parse(value: Any) -> Any:
    """Reads tests that are stored as text. A script is returned as it is."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _COMPRESSED.fullmatch(text):
        return _parse(_decompress(text))
    if not text.startswith(("{", "[")):
        return value
    try:
        return _from_json(text)
    except ValueError as error:
        if isinstance(parsed := parse_literal(text), list | dict):
            return parsed
        raise ValueError(f"the tests are not valid JSON: {error}") from None


def _from_json(text: str) -> Any:
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))  # `int` refuses long numbers


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("they hold more than text")  # so a data file cannot run code


def _decompress(text: str) -> Any:
    """LiveCodeBench's private tests are JSON text that is pickled, compressed, and written in base64."""
    try:
        return _TextUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()
    except (ValueError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise ValueError(f"the compressed tests cannot be read: {error}") from None


def _function_name(fields: Mapping[str, Any]) -> str | None:
    name = fields.get("fn_name") or fields.get("func_name")
    if not name and isinstance(metadata := fields.get("metadata"), dict):
        return _function_name(metadata)
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{reprlib.repr(name)} cannot be the name of a function")
    return name


def _pair_up(inputs: list[Any], outputs: list[Any], function: str | None) -> list[Case]:
    if len(inputs) != len(outputs):
        raise ValueError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs")
    if not inputs:
        raise ValueError("there are no tests, so any program would pass")
    if function:
        return [*_call_cases(function, inputs, outputs)]
    cases = [
        StdinCase(_join_lines(given), _join_lines(wanted))
        for given, wanted in zip(inputs, outputs, strict=True)
    ]
    if not any(case.expected.strip() for case in cases):
        raise ValueError("every expected output is empty, so a program that does nothing would pass")
    return [*cases]


def _call_cases(function: str, inputs: list[Any], outputs: list[Any]) -> list[CallCase]:
    # PRIME and LiveCodeBench have a line of JSON for each value.
    if all(isinstance(each, str) for each in inputs):
        try:
            inputs = [[_from_json(line) for line in each.split("\n") if line.strip()] for each in inputs]
            outputs = [_from_json(each) if isinstance(each, str) else each for each in outputs]
        except ValueError as error:
            raise ValueError(f"the arguments and results of {function} must be JSON: {error}") from None
    if not all(isinstance(each, list) for each in inputs):
        raise ValueError(
            f"each input must be a list of the arguments of {function}, or a line of JSON for each"
        )
    # Much of APPS and TACO has each result in a list of its own, and nothing says which rows do.
    may_be_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)
    return [
        CallCase(
            function, list(map(_with_integer_keys, given)), [wanted, *wanted] if may_be_wrapped else [wanted]
        )
        for given, wanted in zip(inputs, outputs, strict=True)
    ]


def _with_integer_keys(argument: Any) -> Any:
    """JSON turns keys into text. As in APPS's own tester, a dict whose keys all spell integers gets those."""
    if isinstance(argument, dict) and all(_INTEGER.fullmatch(str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _join_lines(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(type(line) in (int, float) or isinstance(line, str) for line in lines):
        raise ValueError(f"a test without fn_name holds text or a list of lines, not {reprlib.repr(value)}")
    return "\n".join(map(str, lines))
