"""What becomes of a run's images: pruning, copies for `eval --out`, regrading and `rollout.from_file`."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from megarl.analysis.regrading import Regrader
from megarl.batch import Batch
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.chat.images import ImageStore
from megarl.chat.messages import image_part
from megarl.config import Config
from megarl.controller.sources.recorded import RecordedSource
from megarl.errors import InputError
from megarl.models.hf_config import parse_architecture
from megarl.runs.run_folder import RunFolder
from megarl.runs.stored_images import with_images_copied
from tests.support import vision_models
from tests.support.image_inputs import picture, pixels_in, pixels_of

WIDTH_REWARD = """
from PIL import Image

def width(solution_str, messages):
    return Image.open(messages[0]["content"][0]["image_url"]["url"]).width
"""


def rows_with(*images, **fields):
    count = len(images)
    tokens = {"prompt_ids": [[1, 9]] * count, "response_ids": [[2]] * count}
    return Batch(group=[0] * count, reward=[0] * count, images=images, **tokens, **fields)


@pytest.mark.parametrize(("keep", "kept"), [(None, [0, 1, 2, 3]), (1, [1, 2]), (0, [])])
def test_a_finished_run_keeps_the_images_of_the_rollouts_that_it_keeps(tmp_path, keep, kept):
    run = RunFolder(Config(run={"dir": str(tmp_path)}, checkpoint={"keep_rollouts": keep}))
    paths = [ImageStore(tmp_path / "images").add(picture(seed)) for seed in range(4)]
    picture(0).save(own := tmp_path / "images" / "mine.png")
    run.write_rollouts(rows_with([paths[0]]), 1)
    run.write_rollouts(rows_with([], [paths[1]]), 2)
    run.write_validation(rows_with([]), 0)
    run.write_validation(rows_with([paths[2]]), 2)
    run.prune_images()
    assert set((tmp_path / "images").iterdir()) == {own, *(Path(paths[index]) for index in kept)}


def test_superseded_rollouts_keep_their_images(tmp_path):
    run = RunFolder(Config(run={"dir": str(tmp_path)}, checkpoint={"keep_rollouts": 1}))
    path = ImageStore(tmp_path / "images").add(picture(0))
    run.write_rollouts(rows_with([], [path], ground_truth=["4", "[5]"]), 2)
    with run.locked():
        backup = run.prepare_to_start(after_step=1)
    run.prune_images()
    [step] = read_rollouts(backup / "step_000002.parquet")
    assert step.batch.images == [(), (path,)] and Path(path).exists()
    assert list(step.batch.ground_truth) == ["4", "[5]"] and not list(run.rollouts.iterdir())


@pytest.mark.parametrize("has_turns", [False, True])
def test_an_evaluations_file_is_graded_again_with_its_own_copies(tmp_path, has_turns):
    path = ImageStore(tmp_path / "temporary").add(picture(0, 21, 5))
    batch = rows_with([path], response_text=["x"])
    if has_turns:
        messages = [{"role": "user", "content": [image_part(path)]}, {"role": "assistant", "content": "x"}]
        batch = batch.replace(turns=[1], messages=[json.dumps(messages)], graded_turn=['{"text": "x"}'])
    write_rollouts(tmp_path / "out.parquet", with_images_copied(batch, tmp_path / "out_images"), 0)
    shutil.rmtree(tmp_path / "temporary")
    [step] = read_rollouts(tmp_path / "out.parquet")
    assert pixels_in(step.batch.images[0]) == pixels_of([picture(0, 21, 5)])
    (tmp_path / "reward.py").write_text(WIDTH_REWARD)
    config = Config(reward={"function": f"{tmp_path}/reward.py:width", "workers": 1})
    with closing(Regrader()) as regrader:
        assert regrader.regrade(step.batch, {"": config}).reward.tolist() == [21]


def test_recorded_images_are_checked_before_the_run_and_are_part_of_its_fingerprint(tmp_path):
    def read(**settings):
        config = Config(model=settings, rollout={"from_file": str(tmp_path / "r.parquet")})
        model = parse_architecture(vision_models.stated_config("smolvlm"), "", config.model)
        return RecordedSource.read_data(config, SimpleNamespace(architecture=model))

    write_rollouts(tmp_path / "r.parquet", rows_with([], [str(tmp_path / "a.jpg")]), 1)
    with pytest.raises(InputError, match=r"r\.parquet: row 2: .*a\.jpg' is missing"):
        read()
    picture(0).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match=r"row 2: .*takes only text"):
        read(processor=None)
    before = read().fingerprint
    picture(1).save(tmp_path / "a.jpg")
    assert read().fingerprint != before
