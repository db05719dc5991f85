import pytest

from megarl.config import load_config
from megarl.metrics.diagnoses import TrainingMonitor

HEALTHY = {
    "mask/num_samples": 64,
    "mask/num_valid_samples": 56,
    "mask/num_truncated_filtered": 8,
    "rollout/truncated_fraction": 0.125,
    "rollout/out_of_turns_fraction": 0.1,
    "rollout/logprob_gap": 0.03,
    "advantage/num_groups": 8,
    "advantage/num_groups_without_signal": 2,
    "reward/mean": 0.5,
}


def warnings(change, *overrides):
    monitor = TrainingMonitor(load_config(None, overrides))
    return [warning for step in [HEALTHY] * 10 + [HEALTHY | change] * 20 for warning in monitor.observe(step)]


@pytest.mark.parametrize(
    ("change", "overrides", "cause"),
    [
        ({"mask/num_valid_samples": 20, "mask/num_truncated_filtered": 44}, [], "hit the length cap"),
        (
            {"mask/num_valid_samples": 20, "mask/num_reward_error_filtered": 40},
            [],
            "the reward function fails",
        ),
        (
            {"rollout/truncated_fraction": 0.4},
            ["mask.overlong_filtering=true"],
            "nothing penalises long responses",
        ),
        ({"mask/num_valid_samples": 20, "mask/num_out_of_turns_filtered": 44}, [], "raise rollout.max_turns"),
        ({"rollout/out_of_turns_fraction": 0.4}, ["mask.turn_limit_filtering=true"], "run out of turns"),
        ({"rollout/logprob_gap": 0.2}, [], "round differently"),
        ({"rollout/logprob_gap": 0.2}, ["rollout.max_staleness=2"], "lower rollout.max_staleness"),
        ({"advantage/num_groups_without_signal": 8}, [], "too easy or too hard"),
    ],
)
def test_each_problem_gets_one_warning_that_names_its_cause(change, overrides, cause):
    (warning,) = warnings(change, *overrides)
    assert cause in warning


def test_a_healthy_run_and_unfiltered_truncation_get_no_warning():
    assert warnings({}, "mask.overlong_filtering=true") == warnings({"rollout/truncated_fraction": 0.4}) == []
