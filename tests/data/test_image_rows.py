"""Images in prompt files, as verl, OpenAI, TRL, LLaVA and Hugging Face's data sets hold them."""

import json
import shutil

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.chat.images import ImageStore
from megarl.chat.messages import images_of, parts_of
from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.schema.data import DataConfig
from megarl.data import fingerprint, load_prompts
from megarl.errors import InputError
from tests.support.image_inputs import data_url, encoded, in_base64, picture, pixels_in, pixels_of, text

A, B = picture(0), picture(1)


def user(content):
    return [{"role": "user", "content": content}]


def shown(prompt):
    names = {A.tobytes(): "[A]", B.tobytes(): "[B]"}
    return "|".join(
        "".join(part.get("text") or names[pixels_in([part["image_url"]["url"]])[0]] for part in parts_of(m))
        for m in prompt.messages
    )


@pytest.fixture
def load(tmp_path):
    (tmp_path / "data" / "pictures").mkdir(parents=True)
    A.save(tmp_path / "data" / "pictures" / "a.png")
    B.save(tmp_path / "data" / "b.png")

    def load(rows, name="a.jsonl", supervised=False, **settings):
        path = tmp_path / "data" / name
        if name.endswith(".jsonl"):
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif name.endswith(".csv"):
            pd.DataFrame(rows).to_csv(path, index=False)
        else:
            pq.write_table(pa.Table.from_pylist(rows), path)
        config = DataConfig(**settings)
        store = ImageStore(tmp_path / "images", config.max_image_pixels)
        return load_prompts([str(path)], config, supervised=supervised, images=store)

    return load


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_verls_rows_mix_with_rows_of_text(load, name):
    images = [{"bytes": encoded(A), "path": "ignored.png"}, {"bytes": None, "path": "b.png"}]
    rows = [{"prompt": user("x<image>y<image>"), "images": images}, {"prompt": user("q"), "images": []}]
    prompts = load(rows * 20, name)
    assert [shown(prompt) for prompt in prompts] == ["x[A]y[B]", "q"] * 20
    assert prompts[0].extra_info == {} and prompts[1].messages == user("q")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "<image>\nq", "image": "pictures/a.png"}, "[A]\nq"),
        ({"question": "q", "Image": in_base64(A)}, "[A]q"),
        ({"prompt": "q", "images": [{"image": "b.png"}, data_url(A)]}, "[B][A]q"),
        ({"prompt": user([text("<image>?"), {"type": "image"}]), "images": ["b.png"]}, "<image>?[B]"),
        (
            {"prompt": user([{"type": "image_url", "image_url": {"url": data_url(A), "detail": "low"}}])},
            "[A]",
        ),
        ({"prompt": user([text("a"), text("b"), {"type": "image", "image": "b.png"}])}, "ab[B]"),
        ({"prompt": user([{"type": "input_image", "image_url": "b.png"}, text("<image>")])}, "[B]<image>"),
    ],
)
def test_each_image_goes_to_its_place(load, row, expected):
    assert shown(load([row])[0]) == expected


def test_the_runs_own_text_holds_no_marks(load):
    settings = {"system_prompt": "<image>", "prompt_suffix": " <image>", "image_key": "photo"}
    assert shown(load([{"prompt": "q<image>", "photo": "b.png"}], **settings)[0]) == "<image>|q[B] <image>"


def test_llavas_conversations_train_under_sft(load):
    turns = [("human", "<image>q"), ("gpt", "an <image> tag"), ("human", "<image>"), ("gpt", "b")]
    row = {"conversations": [{"from": who, "value": said} for who, said in turns]}
    [prompt] = load([row | {"image": ["pictures/a.png", "b.png"]}], supervised=True)
    assert shown(prompt) == "[A]q|an <image> tag|[B]|b"


@pytest.mark.parametrize("column", ["image", "images"])
def test_hugging_faces_image_columns(tmp_path, column):
    def load(*files):
        folder = tmp_path / str(len(files))
        values = [{"bytes": file, "path": None} for file in files]
        rows = {
            "question": ["q"] * len(files),
            column: values if column == "image" else [[v] for v in values],
        }
        feature = datasets.Image() if column == "image" else datasets.List(datasets.Image())
        datasets.Dataset.from_dict(rows).cast_column(column, feature).to_parquet(folder / "train.parquet")
        return load_prompts([f"hf:{folder}:train"], DataConfig(), images=ImageStore(tmp_path / "images"))

    assert shown(load(encoded(A))[0]) == "[A]q"
    with pytest.raises(InputError, match="row 2: the image is broken"):
        load(encoded(A), b"damaged")


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"prompt": "<image>", "images": ["none.png"]}, "none.png' is missing"),
        ({"prompt": "<image>", "images": ["a.jsonl"]}, "is broken"),
        ({"prompt": "<image>", "images": ["http://localhost/a.png"]}, "fetches none"),
        ({"prompt": "<image>", "images": [data_url(picture(0, 20, 20))]}, "data.max_image_pixels"),
        ({"prompt": "<image><image>", "images": ["b.png"]}, "marks is 2.* is 1"),
        ({"prompt": "<image>", "images": ["b.png", "b.png"]}, "marks is 1.* is 2"),
        ({"prompt": "<image>", "images": []}, "the row has none"),
        ({"prompt": user([{"type": "image"}] * 2), "image": "b.png"}, "to fill is 2.* is 1"),
        ({"prompt": user([{"type": "image", "path": "b.png"}]), "image": "b.png"}, "of their own"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(load, row, error):
    good = {"prompt": "<image>", "images": ["b.png"]}
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{error}"):
        load([good, good, row, *[good] * 20], max_image_pixels=100)


def test_a_rows_size_counts_an_images_bytes_as_they_are(load):
    file = encoded(large := picture(0, 64, 64))
    rows = [{"prompt": "q", "image": file}]
    [prompt] = load(rows, "a.parquet", max_row_bytes=len(file) + 50)
    assert pixels_in(images_of(prompt.messages)) == pixels_of([large])
    with pytest.raises(InputError, match="max_row_bytes"):
        load(rows, "a.parquet", max_row_bytes=len(file))


def test_a_resume_notices_other_pixels_but_no_move(load, tmp_path):
    before = fingerprint(load([{"prompt": "q", "image": "b.png"}]))
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert fingerprint(load_prompts([str(moved / "a.jsonl")], DataConfig())) == before
    A.save(moved / "b.png")
    assert fingerprint(load_prompts([str(moved / "a.jsonl")], DataConfig())) != before


def test_an_earlier_releases_run_keeps_its_image_column_as_extra_info(load):
    [prompt] = load([{"prompt": "q", "image": "b.png"}], **OLD_DEFAULTS)
    assert (prompt.messages, prompt.extra_info) == (user("q"), {"image": "b.png"})
