import pytest

from megarl.metrics.engine_metrics import EngineActivity, engine_metrics


def test_the_workers_records_make_one_set_of_metrics():
    first = EngineActivity(40, end_times=[*range(1, 10), 40], cache_use=[0.9, 0.3], retractions=2)
    second = EngineActivity(10, end_times=[*range(1, 10), 10], cache_use=[0.3], retractions=1, moves=4)
    assert engine_metrics([first, second], step_seconds=45) == pytest.approx(
        {
            "time/engine_idle": 20,
            "engine/retractions": 3,
            "engine/moves": 4,
            "engine/cache_use": 0.5,
            "engine/cache_use_max": 0.9,
            "engine/tail_fraction": 1 - 9 / 40,  # 18 of the 20 responses had ended after 9 s
        }
    )


def test_what_was_not_observed_is_absent():
    assert set(engine_metrics([EngineActivity()], 1)) == {
        "time/engine_idle",
        "engine/retractions",
        "engine/moves",
    }
