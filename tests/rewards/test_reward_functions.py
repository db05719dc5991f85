"""Loading a reward function, and the checks made before a run starts."""

import subprocess
import sys

import pytest

from megarl.config import Config
from megarl.data.dataset import load_prompts
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.builtin import BUILTIN_REWARDS, Builtin
from megarl.rewards.functions import load_reward
from megarl.rewards.settings import RewardSettings, read_settings
from megarl.rollout.plugin_checks import check_plugins, needs_answer, row_consumers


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


class LetterSettings(RewardSettings):
    letters: str

    def check_answer(self, answer, extra_info):
        if answer not in self.letters:
            raise ValueError(f"{answer} is none of {self.letters}")

    def default_timeout(self):
        return 7.0


class Letter:
    def __init__(self, settings):
        self.letters = settings.letters

    def __call__(self, solution_str):
        return self.letters.index(solution_str)


def test_one_line_declares_a_built_in_with_its_settings_and_checks(monkeypatch, tmp_path):
    builtin = Builtin(f"{__name__}:Letter", f"{__name__}:LetterSettings", needs_answer=True)
    monkeypatch.setitem(BUILTIN_REWARDS, "letter", builtin)
    with pytest.raises(InputError, match=r"reward\.kwargs\.letters: the letter reward needs it"):
        check_plugins(Config(reward={"function": "letter"}))
    config = Config(reward={"function": "letter", "kwargs": {"letters": "ab"}})
    assert load_reward("letter", config.reward.kwargs).call(RewardRequest(*"abcd")) == 1
    settings = read_settings("letter", config.reward.kwargs)
    assert (settings.timeout(config), settings.timeout(config.updated({"reward.timeout": 5}))) == (7, 5)
    assert read_settings("mine:f", {"a": 1}).timeout(Config()) == 30
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"prompt": "q", "answer": "a"}\n{"prompt": "q", "answer": "z"}\n')
    with pytest.raises(InputError, match="line 2: z is none of ab"):
        load_prompts([str(rows)], config.data, consumers=row_consumers(config))


def test_checks_and_graders_import_nothing_heavy():
    code = (
        "import sys, megarl.rewards.grader_host, megarl.envs.calculator, megarl.chat.tokenizer\n"
        "from megarl.rollout.plugin_checks import check_plugins\n"
        "check_plugins(megarl.config.Config(reward={'function': 'gsm8k'}))\n"
        "print({'torch', 'transformers', 'sympy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
