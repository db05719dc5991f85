import functools
import json

import pytest

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch.rollout_files import read_rollouts
from megarl.cluster.runtime import ray_session
from megarl.config import load_config
from tests.support import tiny_models, vision_models
from tests.support.command import Command
from tests.support.workers import ON_CPU, ROOT, Ranks, discarded_on_failure, write_prompts

# Fixtures that take long to start, and the group of tests that one process runs to share each.
GROUPS = {
    "_ranks": "ranks",
    "engines": "ranks",
    "_gpu_ranks": "gpu-ranks",
    "sglang": "sglang",
    "verdicts": "verdicts",
    "parser": "parser",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(item.get_closest_marker("workers")))  # the quick ones fail first
    for item in items:
        if groups := [group for fixture, group in GROUPS.items() if fixture in item.fixturenames]:
            item.add_marker(pytest.mark.xdist_group(groups[0]))


@pytest.fixture(scope="session")
def ray():
    with ray_session(None):
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @functools.cache
    def make(kind, seed=0, **changes):
        return tiny_models.save_model(tmp_path_factory.mktemp(kind), kind, seed, **changes)

    return make


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    @functools.cache
    def make(kind, seed=0, **changes):
        return vision_models.save_model(tmp_path_factory.mktemp(kind), kind, seed, **changes)

    return make


@pytest.fixture(scope="session")
def rollout_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rollouts") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny_models.random_rows()))
    return path


@pytest.fixture(scope="session")
def batch(rollout_file):
    config = load_config(None, ["mask.overlong_filtering=true"])
    return add_advantages(apply_mask(next(read_rollouts(rollout_file)).batch, config), config)


@pytest.fixture(scope="session")
def _ranks(ray, tmp_path_factory):
    return Ranks(tmp_path_factory.mktemp("logs"))


@pytest.fixture
def ranks(_ranks, request):
    yield from discarded_on_failure(_ranks, request)


@pytest.fixture
def command(tmp_path):
    started = []

    def start(*overrides, **options):
        started.append(Command(tmp_path, *ON_CPU, *overrides, **options))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()


@pytest.fixture
def live_run(model_folder, tmp_path):
    """The settings of a small run with an engine, in which every step changes the weights a lot."""
    return [
        f"model.path={model_folder('llama')}",
        f"data.train={write_prompts(tmp_path / 'prompts.jsonl')}",
        f"reward.function={ROOT}/tests/support/user_code.py:flagging_reward",
        "rollout={prompts_per_step: 2, max_new_tokens: 12}",
        "actor.lr=3e-3",
        "algorithm.entropy_coef=0.1",
    ]
