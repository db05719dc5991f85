"""Loading a reward function, and the checks made before a run starts."""

import subprocess
import sys

import pytest

from megarl.config import Config
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward
from megarl.rollout.plugin_checks import check_plugins, needs_answer


def reward_file(folder, source):
    (folder / "reward.py").write_text(source)
    return f"{folder}/reward.py:f"


@pytest.mark.parametrize(
    ("parameters", "returned", "expected"),
    [
        ("data_source, solution_str, ground_truth, extra_info=None", "solution_str + extra_info", "bd"),
        ("data_source, solution_str, ground_truth", "data_source + ground_truth", "ac"),
        ("ground_truth, solution_str, method='m'", "solution_str + ground_truth + method", "bcm"),
        ("solution_str, **kwargs", "solution_str + kwargs['extra_info']", "bd"),
        ("w, x, y, z", "w + x + y + z", "abcd"),
        ("w=0, x=0, y=0, z=0", "w + x + y + z", "abcd"),
        ("data_source, text, truth, extra_info=None, **kwargs", "text + extra_info", "bd"),
    ],
)
def test_each_supported_signature_gets_the_right_arguments(tmp_path, parameters, returned, expected):
    function = load_reward(reward_file(tmp_path, f"def f({parameters}): return {returned}"))
    assert function.call(RewardRequest(*"abcd")) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(response, answer): ...", r"takes \(response, answer\)"),
        ("def f(solution_str, answer, a=1, b=2): ...", "four positional"),
        ("def f(data_source, solution_str, ground_truth, extra_info, judge): ...", "judge"),
        ("import no_such_package", "no_such_package"),
        ("def g(): ...", "no function"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=f"^reward.function: .*{message}"):
        check_plugins(Config(reward={"function": reward_file(tmp_path, source)}))


def test_a_reward_must_be_named():
    with pytest.raises(InputError, match=r"reward\.function: set it"):
        check_plugins(Config())
    with pytest.raises(InputError, match="did you mean gsm8k"):
        check_plugins(Config(reward={"function": "gsm8"}))


def test_only_built_ins_need_an_answer():
    names = ["gsm8k", "math", "arithmetic", "mine:f", None]
    assert [needs_answer(Config(reward={"function": name})) for name in names] == [True] * 3 + [False] * 2


def test_checks_and_graders_import_nothing_heavy():
    code = (
        "import sys, megarl.rewards.grader_host, megarl.envs.calculator, megarl.chat.tokenizer\n"
        "from megarl.rollout.plugin_checks import check_plugins\n"
        "check_plugins(megarl.config.Config(reward={'function': 'gsm8k'}))\n"
        "print({'torch', 'transformers', 'sympy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
