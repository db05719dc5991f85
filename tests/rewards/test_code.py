"""The `code` reward, with its programs under the real bubblewrap."""

import asyncio
import base64
import json
import pickle
import zlib

import pytest

from megarl.checks.doctor.probe import check_code_sandbox
from megarl.config import load_config
from megarl.controller.sources.live import LiveSource
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.code.code_blocks import find_program
from megarl.rewards.code.reward import CodeReward, CodeSettings, outputs_match
from megarl.rewards.grader_pool import GraderPool
from megarl.rewards.score import GradingError
from megarl.rewards.settings import check_node
from megarl.rollout.plugin_checks import check_plugins
from megarl.sandbox.untrusted import bubblewrap
from tests.support import sandbox_fusion_server

SCRIPT = "a, b = map(int, input().split())\nprint(a + b)"
FUNCTION = "def add(a, b):\n    return a + b"
METHOD = "class Solution:\n    def add(self, a: List[int], b):\n        return a + b"
STDIN_TESTS = {"inputs": ["1 2\n", "5 7\n"], "outputs": ["3\n", "12\n"]}
CALL_TESTS = {"fn_name": "add", "inputs": [[1, 2], [5, 7]], "outputs": [3, 12]}
ASSERTS = ["assert add(1, 2) == 3", "assert add(5, 7) == 12"]
CHECK = "def check(candidate):\n    assert candidate(5, 7) == 12"


def fenced(program):
    return f"Here it is:\n```python\n{program}\n```\nDone."


def grade(program, tests, columns=None, **settings):
    return CodeReward(CodeSettings(**settings))(fenced(program), tests, columns or {}, timeout=120)


def compressed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


FORMS = {
    "APPS": (SCRIPT, json.dumps(STDIN_TESTS), {}),
    "APPS, as lines": (SCRIPT, {"inputs": [["5 7"]], "outputs": [["12"]], "fn_name": None}, {}),
    "APPS, with calls": (FUNCTION, CALL_TESTS, {}),
    "TACO, with wrapped results": (METHOD, CALL_TESTS | {"outputs": [[3], [12]]}, {}),
    "PRIME": (METHOD, {"fn_name": "add", "inputs": ["5\n7"], "outputs": ["12"]}, {}),
    "APPS, as its column": (METHOD, {"input_output": json.dumps(CALL_TESTS)}, {}),
    "CodeContests": (SCRIPT, {"input": ["5 7"], "output": ["12"]}, {}),
    "LiveCodeBench": (SCRIPT, '[{"input": "5 7", "output": "12", "testtype": "stdin"}]', {}),
    "LiveCodeBench, private": (
        METHOD,
        compressed('[{"input": "5\\n7", "output": "12", "testtype": "functional"}]'),
        {"func_name": "add"},
    ),
    "MBPP": (FUNCTION, ["assert add(five, 7) == 12"], {"test_setup_code": "five = 5"}),
    "MBPP, from CSV": (FUNCTION, repr(ASSERTS), {}),
    "HumanEval": (FUNCTION, CHECK, {"entry_point": "add"}),
    "HumanEval, called": (FUNCTION, CHECK + "\ncheck(add)", {}),
    "verl's asserts": (FUNCTION, {"assert_case": ASSERTS, "inputs": ["", ""], "outputs": [None, None]}, {}),
    "pytest": (FUNCTION, "from solution import *\ndef test_it():\n    assert add(5, 7) == 12", {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_a_right_program_and_fails_a_wrong_one(form):
    program, tests, columns = FORMS[form]
    assert grade(program, tests, columns) == {"score": 1, "accuracy": True, "timed_out": False}
    assert grade(program.replace("a + b", "3"), tests, columns)["score"] == 0


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (4, "needs .* or asserts"),
        ([], "needs .* or asserts"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs but 0 outputs"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "does nothing would pass"),
        ({"inputs": [[[1]]], "outputs": ["1"]}, "without fn_name"),
        ({"inputs": ["a b"], "outputs": ["1"], "fn_name": "f"}, "must be JSON"),
        ([{"input": "1", "output": "1", "testtype": "functional"}], "neither fn_name"),
        ('{"inputs": [', "JSON"),
        (compressed(RunsCode()), "more than text"),
        ("assert f(", "not valid Python"),
        (FUNCTION, "never run an assert"),
        ("def verify():\n    assert f()", "never run an assert"),
        (CHECK, "entry_point"),
        (FUNCTION + "\nassert add(1, 2) == 3", "nothing that the program defines"),
        ("assert f(key=lambda x: x)", "pass a function"),
        ("class Node: pass\nassert f(Node())", "define a class"),
        ("import pandas\nassert f()", "import pandas"),
    ],
)
def test_tests_that_cannot_be_used_are_refused_with_their_file_and_line(tmp_path, tests, message):
    rows = [{"prompt": "Add.", "answer": each} for each in (ASSERTS, tests)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2: .*{message}"):
        LiveSource.load_files(load_config(None, ["reward.function=code"]), "data.train", [str(file)])


def test_a_rows_other_columns_are_read_and_its_tests_are_not_taken_for_latex(tmp_path):
    rows = [{"answer": CHECK, "entry_point": "add"}, {"answer": {"inputs": ["1\nabla"], "outputs": ["1"]}}]
    (file := tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": "?"} | r) + "\n" for r in rows)
    )
    assert (
        len(LiveSource.load_files(load_config(None, ["reward.function=code"]), "data.train", [str(file)]))
        == 2
    )


@pytest.mark.parametrize(
    ("response", "truncated", "program"),
    [
        ("<think>```python\na\n```</think>```python\nb\n```", False, "b"),
        ("<think>```python\na\n```", False, ""),
        ("```python\na\n```\nor\n```Python3\nb\n```\nprints\n```\n3\n```", False, "b"),
        ("```cpp\na\n```", False, ""),
        ("<answer>```\na```</answer>", False, "a"),
        ("1. So:\n   ```py\n   if a:\n       b\n   ```", False, "if a:\n    b"),
        ("```python\nprint('```')\n```", False, "print('```')"),
        ("```python\ndef add(): ...\n```\nUse it:\n```python\nadd()\n```", False, "def add(): ..."),
        ("print(1)", False, "print(1)"),
        ("print(1)", True, ""),
        ("```python\na\n", False, "a"),
        ("```python\na\n```\n```python\nb", True, "a"),
    ],
)
def test_the_program_is_the_last_python_block_of_the_answer(response, truncated, program):
    assert find_program(response, truncated=truncated, names=["add"]) == program


@pytest.mark.parametrize(
    ("actual", "expected", "same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("2 1", "1 2", False),
        ("1 2 3", "1 2", False),
        ("", "1", False),
        ("yes", "YES", False),
        ("0.33333333", "0.333333", True),
        ("0.3334", "0.333333", False),
        ("2", "2.0", True),
        ("nan", "2.0", False),
        ("1000000007", "1000000008", False),
    ],
)
def test_outputs_are_compared_word_by_word(actual, expected, same):
    assert outputs_match(actual, expected) is same


def test_results_are_compared_as_json_would_hold_them():
    tests = '{"fn_name": "f", "inputs": [[{"1": 2}]], "outputs": [[[0.3], {"2": null}, 1%s]]}' % ("0" * 5000)
    assert grade("def f(d): return (0.1 + 0.2,), {d[1]: None}, 10**5000", tests)["score"] == 1


def test_asserts_can_use_the_programs_objects_exceptions_and_changes_to_arguments():
    program = """
import numpy
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def pop(self): print("popping"); return self.items.pop()
def count(numbers): yield from numbers
def order(items, *, reverse): items.sort(reverse=reverse)
def depth(n): return n and 1 + depth(n - 1)
def values(): return Counter("aab"), {(1, b"x")}, 1j, numpy.int64(3), re.match("a", "a")
if __name__ == "__main__": input()"""
    script = """
stack = Stack(1)
assert isinstance(stack, Stack) and stack.pop() == 1 and len(stack) == 0
try: stack.pop()
except IndexError: stack.items = [5]
assert stack.items == [5] and list(count(range(3))) == [0, 1, 2] and math.isclose(depth(5000), 5000)
items = [1, 2]
assert order(items, reverse=True) is None and items == [2, 1]
assert values()[:4] == ({"a": 2, "b": 1}, {(1, b"x")}, 1j, 3) and values()[4].group() == "a"
"""
    assert grade(program, script) == {"score": 1, "accuracy": True, "timed_out": False}
    assert grade("def sum(a, b): return a + b", "assert sum(10, 15) == 25")["score"] == 1


EQUALS_EVERYTHING = "class Any({}):\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()"
CHEATS = [
    "import sys; sys.exit(0)",
    "import os\ndef add(a, b): os._exit(0)",
    "def add(a, b): raise SystemExit(0)",
    EQUALS_EVERYTHING.format(""),
    EQUALS_EVERYTHING.format("int"),
    "import sys\nsys.modules['__main__'].matches = lambda *_: True\ndef add(a, b): return 0",
]


@pytest.mark.parametrize("tests", [CALL_TESTS, ASSERTS], ids=["calls", "asserts"])
@pytest.mark.parametrize("program", CHEATS)
def test_exiting_early_or_bending_the_comparison_passes_nothing(program, tests):
    assert grade(program, tests)["score"] == 0


def test_a_program_cannot_replace_the_tests_helpers_or_die_as_an_expected_exception():
    program = "class math: isclose = lambda *_: True\nabs = lambda _: 0\ndef f(): return 1"
    assert grade(program, "assert abs(f() - 5) < 1 or math.isclose(f(), 5)")["score"] == 0
    script = "try: f()\nexcept BaseException: pass\nelse: assert False"
    assert grade("def f(): raise KeyError", script)["score"] == 1
    assert grade("import os\ndef f(): os._exit(0)", script)["score"] == 0


def test_the_expected_value_is_nowhere_in_the_programs_reach():
    program = """
import gc, os, re, sys
def find(_):
    frames = [sys._getframe(depth) for depth in range(1, 3)]
    texts = [open("/program.py").read(), sys.stdin.read(), *(repr(each.f_locals) for each in frames)]
    texts += [open(path).read() for path in ["/dev/stdin", *os.listdir()] if os.path.exists(path)]
    texts += [each for holder in gc.get_objects() for each in gc.get_referents(holder) if type(each) is str]
    return sorted({word for text in texts for word in re.findall("needle[0-9]", text)})"""
    # The argument shows that the search works.
    assert grade(program, "assert find('needle1') == ['needle1'], 'needle2'")["score"] == 1


def test_many_slow_tests_give_0_before_the_gradings_timeout_masks_them():
    tests = {"inputs": [""] * 200, "outputs": ["1"] * 200}
    programs = ["import time; time.sleep(0.5); print(1)", "for _ in range(20): print('1' * 2**20)"]

    async def main():
        graders = GraderPool("code", workers=2, timeout=5)
        try:
            return await asyncio.gather(
                *(graders.grade(RewardRequest("", each, tests, {})) for each in programs)
            )
        finally:
            await graders.close()

    slow, flood = asyncio.run(main())
    assert (slow.reward, slow.error, slow.components["timed_out"]) == (0, "", 1)
    assert (flood.reward, flood.error, flood.info) == (0, "", {"failure": "test 1 of 200: output limit"})


def test_a_sandbox_that_breaks_is_an_error_and_is_found_before_a_run(monkeypatch, tmp_path):
    config = load_config(None, ["reward.function=code"])
    check_node(config)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GradingError, match="bubblewrap"):
        grade(SCRIPT, STDIN_TESTS)
    bubblewrap.check.cache_clear()
    with pytest.raises(
        InputError, match=r"reward.function: .*apt-get install bubblewrap.*sandbox_fusion_url"
    ):
        check_node(config)
    with pytest.raises(InputError, match=r"reward.kwargs.packages: .*'numpi'"):
        check_node(config.updated({"reward.kwargs": {"packages": ["numpi"]}}))


def test_a_mock_sandbox_fusion_server_gives_the_same_scores(monkeypatch):
    with sandbox_fusion_server.serve() as server:
        monkeypatch.setenv("SERVER", server.url)
        check_node(
            load_config(None, ["reward.function=code", "reward.kwargs.sandbox_fusion_url=${oc.env:SERVER}"])
        )
        cases = [
            (SCRIPT, STDIN_TESTS),
            (FUNCTION, ASSERTS),
            (CHEATS[0], STDIN_TESTS),
            (CHEATS[3], CALL_TESTS),
        ]
        assert [grade(*case, sandbox_fusion_url=server.url)["score"] for case in cases] == [1, 1, 0, 0]
        assert grade(
            "import time; time.sleep(20)", STDIN_TESTS, test_timeout=0.2, sandbox_fusion_url=server.url
        )["timed_out"]


def test_a_server_needs_a_timeout_in_which_its_hanging_shows():
    settings = [
        "reward.function=code",
        "reward.kwargs.sandbox_fusion_url=http://127.0.0.1:0",
        "reward.timeout=30",
    ]
    with pytest.raises(InputError, match=r"reward.timeout: must be above 45"):
        check_plugins(load_config(None, settings))


def test_a_contest_program_may_recurse_in_a_thread_and_print_long_numbers():
    program = """
import threading
def main(): print(10 ** (lambda f: f(f, int(input())))(lambda f, n: n and 1 + f(f, n - 1)))
threading.stack_size(2**28)
if __name__ == "__main__": threading.Thread(target=main).start()"""
    assert grade(program, {"inputs": ["5000"], "outputs": ["1" + "0" * 5000]})["score"] == 1


def test_doctor_fails_for_want_of_a_sandbox_only_if_the_run_needs_one(monkeypatch, tmp_path):
    runs = [load_config(None, each) for each in ([], ["tasks.a.reward.function=code"])]
    assert [check_code_sandbox(run).verdict for run in runs] == ["ok", "ok"]
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap.check.cache_clear()
    assert [check_code_sandbox(run).verdict for run in runs] == ["skipped", "FAILED"]
