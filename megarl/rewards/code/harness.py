"""Tests a program's functions from another process, so that the program cannot read or bend the test.

This file runs as a script inside the sandbox, perhaps under an older Python, and cannot import megarl. It
forks the program's process first, and only then reads the job from stdin. Plain values cross between the two
as copies. Any other object stays with the program, and the test gets a `RemoteObject`, which equals nothing
else. If the test passes, this prints the job's `password`.
"""

from __future__ import annotations

import builtins
import collections
import ctypes
import json
import math
import operator
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every test down
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, TextIO

TOLERANCE = 1e-6
_PR_SET_DUMPABLE = 4
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque, bytes, bytearray)
}
# Types that cross as text: each one's module, and the method that reads it, if not its constructor.
_TEXT_TYPES = {
    "complex": ("builtins", None),
    "Decimal": ("decimal", None),
    "Fraction": ("fractions", None),
    "datetime": ("datetime", "fromisoformat"),
    "date": ("datetime", "fromisoformat"),
}


def encode(value: Any, reference: Callable[[Any], int] | None = None) -> Any:
    """Returns a value as JSON data. `reference` gives a number to each object that cannot be copied."""
    kind = type(value)
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 64 else ["int", hex(value)]  # long decimals are refused
    if isinstance(value, dict):
        return ["dict", [[encode(key, reference), encode(item, reference)] for key, item in value.items()]]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, [encode(item, reference) for item in value]]
    if isinstance(value, range):
        return ["range", [value.start, value.stop, value.step]]
    if kind.__name__ in _TEXT_TYPES:
        return [kind.__name__, str(value)]
    if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
        plain = encode(value.tolist(), reference)
        return ["array", plain] if value.ndim else plain
    assert reference, f"a {kind.__name__} cannot be copied"
    return ["reference", reference(value)]


def decode(data: Any, dereference: Callable[[int], Any] | None = None) -> Any:
    if not isinstance(data, list):
        return data
    tag, content = data
    if tag == "int":
        return int(content, 16)
    if tag == "dict":
        return {decode(key, dereference): decode(item, dereference) for key, item in content}
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(item, dereference) for item in content)
    if tag == "range":
        return range(*content)
    if tag in _TEXT_TYPES:
        module, method = _TEXT_TYPES[tag]
        kind = getattr(__import__(module), tag)
        return (getattr(kind, method) if method else kind)(str(content))
    if tag == "array":
        return __import__("numpy").array(decode(content, dereference))
    assert dereference
    return dereference(content)


def is_close(actual: float, expected: float) -> bool:
    return math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def matches(actual: Any, expected: Any) -> bool:
    """Compares a result with a value from JSON, which has no tuples and only text as keys."""
    if isinstance(expected, float):
        return isinstance(actual, (int, float)) and is_close(actual, expected)
    if isinstance(expected, (list, tuple)):
        is_alike = isinstance(actual, (list, tuple)) and len(actual) == len(expected)
        return is_alike and all(map(matches, actual, expected))
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or len(actual) != len(expected):
            return False
        by_text = {str(key): item for key, item in actual.items()}
        return all(str(key) in by_text and matches(by_text[str(key)], expected[key]) for key in expected)
    return (actual == expected) is True


def _send(stream: TextIO, message: Any) -> None:
    stream.write(json.dumps(message) + "\n")
    stream.flush()


# The program's process.


def _load(source: str, names: list[str]) -> dict[str, Any]:
    """Returns those of the names that the program defines, at its top level or in its class `Solution`."""
    module = sys.modules["solution"] = type(sys)("solution")
    exec(source, vars(module))
    found = {name: vars(module)[name] for name in names if name in vars(module)}
    methods = [name for name in names if hasattr(vars(module).get("Solution"), name)]
    return {**found, **{name: getattr(module.Solution(), name) for name in methods}}


def _serve(requests: TextIO, replies: TextIO) -> None:
    operations: dict[str, Any] = {**vars(builtins), **vars(operator), "load": _load}
    operations["call"] = lambda function, *args, **kwargs: function(*args, **kwargs)
    objects: dict[int, Any] = {}

    def reference(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    for line in requests:
        operation, args, kwargs = decode(json.loads(line), objects.__getitem__)
        before = [encode(each, reference) for each in args]
        result = error = None
        try:
            result = operations[operation](*args, **kwargs)
        except Exception as raised:
            kind = next(each for each in type(raised).__mro__ if each.__module__ == "builtins")
            error = kind.__name__, str(raised)
        changed = {place: each for place, each in enumerate(args) if encode(each, reference) != before[place]}
        _send(replies, encode((result, error, changed), reference))


# The test's process.


class Program:
    """The test's connection to the program's process. Nothing that comes from there is trusted."""

    def __init__(self, requests: TextIO, replies: TextIO) -> None:
        self._requests = requests
        self._replies = replies
        self._objects: dict[int, RemoteObject] = {}

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        request = encode((operation, args, kwargs), self._reference)
        try:
            _send(self._requests, request)
            result, error, changed = decode(json.loads(self._replies.readline()), self._dereference)
            for place, new in changed.items():
                _update_in_place(args[place], new)
        except Exception:  # this must not reach the test, which may expect an exception
            _fail("the program ended before it returned")
        if error:
            kind: Any = getattr(builtins, error[0], None)
            raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception)(error[1])
        return result

    def _reference(self, value: Any) -> int:
        if not isinstance(value, RemoteObject):
            _fail(f"the test cannot pass a {type(value).__name__} to the program")
        return vars(value)["_number"]

    def _dereference(self, number: int) -> RemoteObject:
        return self._objects.setdefault(number, RemoteObject(self, number))


def _forward(operation: str) -> Any:
    return lambda self, /, *args, **kwargs: self._program.ask(operation, self, *args, **kwargs)


class RemoteObject:
    """Stands for an object in the program's process. Comparisons and arithmetic are never passed on to it."""

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_program=program, _number=number)

    __call__ = _forward("call")
    __setattr__ = _forward("setattr")
    __getitem__ = _forward("getitem")
    __setitem__ = _forward("setitem")
    __iter__ = _forward("iter")
    __next__ = _forward("next")
    __len__ = _forward("len")
    __bool__ = _forward("bool")
    __str__ = _forward("str")
    __repr__ = _forward("repr")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":  # numpy would take a memory address from one
            raise AttributeError(name)
        return self._program.ask("getattr", self, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return self._program.ask("isinstance", instance, self)


def _update_in_place(argument: Any, new: Any) -> None:
    if isinstance(argument, list):
        argument[:] = new
    elif isinstance(argument, (dict, set)):
        argument.clear()
        argument.update(new)


def _fail(reason: str) -> NoReturn:
    print(f"\n{reason}", file=sys.stderr, flush=True)
    os._exit(1)


def _run_test(program: Program, job: dict[str, Any]) -> None:
    defined = program.ask("load", job["program"], list(job["names"]))
    # Only the names that the test asks for, or the program could replace `sorted` or `abs`.
    defined = {name: defined[name] for name in job["names"] if name in defined}
    if not defined:
        _fail(f"the program does not define {' or '.join(job['names'])}")
    if "script" in job:
        exec(job["script"], {"__name__": "__main__", **defined})
        return
    result = defined[job["names"][0]](*job["arguments"])
    result = result.tolist() if type(result).__module__ == "numpy" else result
    if not any(matches(result, expected) for expected in job["accepted"]):
        _fail("wrong answer")


def main() -> None:
    requests, replies = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(requests[1])
        os.close(replies[0])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        _serve(os.fdopen(requests[0]), os.fdopen(replies[1], "w"))
        os._exit(0)
    os.close(requests[0])
    os.close(replies[1])
    # Where there is a /proc, this closes our part of it.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    job = decode(json.load(sys.stdin))
    # The program could open a file again. Importing pathlib would slow every test down.
    if os.path.isfile("/dev/stdin"):  # noqa: PTH113
        os.unlink(os.path.realpath("/dev/stdin"))  # noqa: PTH108
    try:
        _run_test(Program(os.fdopen(requests[1], "w"), os.fdopen(replies[0])), job)
    except BaseException as error:
        _fail(f"{type(error).__name__}: {error}")
    print(f"\n{job['password']}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
