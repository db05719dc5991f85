import pytest

from megarl.algorithms import learning_rate
from megarl.config.schema.trainer import TrainerConfig


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, {1: 1, 10: 1}),
        ({"lr_schedule": "linear"}, {1: 1, 5: 0.6, 10: 0.1}),
        ({"lr_schedule": "cosine", "min_lr": 0.2}, {1: 1, 6: 0.6}),
        ({"lr_warmup_steps": 4}, {1: 0.25, 4: 1, 5: 1}),
        ({"lr_schedule": "linear", "lr_warmup_steps": 2}, {1: 0.5, 3: 1, 7: 0.5}),
        ({"lr_schedule": "linear", "lr_decay_steps": 2, "min_lr": 0.5}, {2: 0.75, 3: 0.5, 10: 0.5}),
        ({"lr_schedule": "linear", "lr_warmup_steps": 2, "lr_decay_steps": 2}, {2: 1, 3: 0}),
    ],
)
def test_rates(settings, rates):
    trainer = TrainerConfig(lr=1, **settings)
    assert {step: learning_rate(trainer, step, 10) for step in rates} == pytest.approx(rates)
