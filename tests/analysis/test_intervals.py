import numpy as np
import pytest
from scipy import stats

from megarl.analysis.report.intervals import Difference, difference_of_means


def test_one_prompt_gives_welchs_interval_and_one_seed_the_paired_one():
    rng = np.random.default_rng(0)
    arm, baseline = rng.normal(size=(5, 1)), 3 * rng.normal(size=(3, 1))
    result = difference_of_means(arm, baseline)
    welch = stats.ttest_ind(arm[:, 0], baseline[:, 0], equal_var=False).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(welch))
    arm, baseline = rng.normal(size=(2, 1, 12))
    result = difference_of_means(arm, baseline)
    assert (result.low, result.high) == pytest.approx(
        tuple(stats.ttest_rel(arm[0], baseline[0]).confidence_interval())
    )


@pytest.mark.parametrize(("seed_noise", "prompt_noise"), [(0, 0), (1, 0), (0, 1), (0.3, 0.6)])
def test_the_interval_covers_the_true_difference_whether_seeds_or_prompts_vary(seed_noise, prompt_noise):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        shared = rng.normal(size=30)  # how hard each prompt is for both arms
        arm, baseline = (
            shared
            + prompt_noise * rng.normal(size=30)
            + seed_noise * rng.normal(size=(5, 1))
            + rng.normal(size=(5, 30))
            for _ in range(2)
        )
        result = difference_of_means(arm + 0.5, baseline)
        covered.append(result.low <= 0.5 <= result.high)
    assert 0.935 < np.mean(covered) < 0.98


def test_one_score_gives_no_interval_and_equal_scores_an_empty_one():
    assert difference_of_means(np.ones((1, 1)), np.zeros((1, 1))) == Difference(1, None, None)
    assert difference_of_means(np.ones((3, 4)), np.zeros((2, 4))) == Difference(1, 1, 1)
