"""The report, as headless Chromium shows it."""

import contextlib
import csv
import json
import random
import shutil
import string

import pytest
from playwright.sync_api import sync_playwright

from megarl.algorithms import add_advantages, apply_mask
from megarl.analysis.replay import scored_steps
from megarl.analysis.report import write_report
from megarl.batch import Batch
from megarl.batch.rollout_files import write_rollouts
from megarl.config import load_config
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.loggers import MetricsLog
from megarl.runs.run_folder import RunFolder
from tests.support.stored_runs import samples, store_run

HOSTILE = (
    '</script><!--<script>window.hit = 1</script><img src=x onerror="window.hit = 1"> @DATA@ &lt; 漢\u2028'
)


def write_run(folder, *overrides, steps=3, reward=1.0, texts=(HOSTILE, "long", "flagged", "wrong")):
    config = load_config(None, ["model.path=some/model", f"run.dir={folder}", *overrides])
    batch = Batch(
        group=[0] * 4,
        prompt_ids=[[1]] * 4,
        response_ids=[[2], [2] * 8, [2] * 2, [2] * 3],
        reward=[reward, 0, 1, 0],
        components={"<b>bold</b>": [1.0] * 4},
        truncated=[0, 1, 0, 0],
        mask_sample=[0, 0, 1, 0],
        prompt_text=["What is 1 + 1?"] * 4,
        response_text=list(texts),
    )
    batch, run, log = add_advantages(apply_mask(batch, config), config), RunFolder(config), MetricsLog(config)
    with run.locked():
        run.prepare_to_start(0)
    run.write_rollouts(batch, 1)
    metrics = batch_metrics(batch, config) | {"time/step": 3, "time/rollout": 2}
    for step in range(1, steps + 1):
        log.write(step, metrics)
        if step > 1:
            run.write_rollouts(batch, step)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        closed = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        with contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=closed)) as browser:
            yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and fails the test if the page raises an error or loads anything else."""
    page, problems, out = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    allowed = (out.as_uri(), "blob:")
    page.on("request", lambda request: request.url.startswith(allowed) or problems.append(request.url))

    def show(*runs):
        write_report(runs, out)
        page.goto(out.as_uri())
        return page

    yield show
    assert not problems and page.evaluate("window.hit") is None
    page.close()


def traces(page, title):
    figure = page.locator("figure").filter(has=page.get_by_text(title, exact=True))
    assert figure.locator("svg .trace").count()
    return [trace["y"] for trace in figure.locator(".plot").evaluate("plot => plot.data")]


def test_seeds_make_a_band_and_arms_can_be_hidden(show, tmp_path):
    for seed, reward in enumerate([1, 3, 5]):
        write_run(tmp_path / "sweep" / "plain" / f"seed-{seed}", f"run.seed={seed}", reward=reward)
    running = write_run(tmp_path / "<i>other", "mask.overlong_filtering=true", steps=2)
    with (running / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    page = show(tmp_path / "sweep", running)
    assert page.locator("#arms span").all_text_contents() == [" sweep/plain (3 seeds)", " <i>other"]
    assert traces(page, "reward/mean") == [[0.5] * 3, [1.5] * 3, [1] * 3, [0.5] * 2]
    assert traces(page, "reward/<b>bold</b>") and traces(page, "seconds per step, by phase") == [[2], [2]]
    page.get_by_label("sweep/plain (3 seeds)").uncheck()
    assert traces(page, "mask/num_truncated_filtered") == [[1, 1]]


def test_samples_are_text_and_filter_by_step_and_reason(show, tmp_path):
    page = show(write_run(tmp_path / "run", "mask.overlong_filtering=true"))
    responses = page.locator(".response")
    assert responses.count() == 12 and responses.all_text_contents().count(HOSTILE) == 3
    page.select_option("#reason", "truncated")
    assert responses.all_text_contents() == ["long"] * 3
    page.select_option("#step", "2")
    page.select_option("#reason", "env")
    assert responses.all_text_contents() == ["flagged"]


def test_episodes_that_ran_out_of_turns_have_charts_and_filters(show, tmp_path):
    fields = {"turns": [1, 3], "out_of_turns": [0, 1], "tool_calls": [0, 3], "broken_calls": [0, 0]}
    batch = samples([(None, [(1, 2), (0, 6)])], response_text=["done", "lost"], **fields)
    page = show(store_run(tmp_path / "run", batch, "mask.turn_limit_filtering=true", steps=1))
    names = [
        "rollout/turns",
        "rollout/tool_calls",
        "rollout/out_of_turns_fraction",
        "mask/num_out_of_turns_filtered",
    ]
    assert [traces(page, name) for name in names] == [[[2]], [[1.5]], [[0.5]], [[1]]]
    assert not page.get_by_text("rollout/broken_calls", exact=True).count()
    page.select_option("#ending", "out of turns")
    assert page.locator(".response").all_text_contents() == ["lost"]
    assert page.get_by_text("turns 3, out of turns").is_visible()
    assert page.locator(".reason").all_text_contents() == ["masked: out_of_turns"]


def test_a_rollout_file_and_a_run_before_its_first_step_can_be_shown(show, tmp_path):
    rows = [{"group": "q", "prompt_ids": [1], "response_ids": [5, 6], "reward": r} for r in (1, 0, None)]
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = show(tmp_path / "bare.jsonl")
    assert traces(page, "reward/mean") == [[0.5]]
    assert page.locator(".response").all_text_contents() == ["5 6"] * 3
    assert page.locator(".reason").all_text_contents() == ["masked: reward_error"]
    (tmp_path / "new" / "logs").mkdir(parents=True)
    assert show(tmp_path / "new").get_by_text("No step has finished yet").is_visible()


def test_an_episode_is_one_sample_and_tasks_have_charts_and_a_filter(show, tmp_path):
    def row(group, episode, reward, text):
        task = "sums" if group else "tools"
        ids = {"prompt_ids": [1], "response_ids": [5, 6], "response_text": text}
        return {"group": group, "episode": episode, "task": task, "reward": reward} | ids

    rows = [row(0, 0, 1, "first"), row(0, 1, 0, "loser"), *[row(0, 0, 1, "more")] * 9, row(1, None, 1, "sum")]
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = write_run(tmp_path / "run", steps=1)
    [step] = scored_steps(tmp_path / "bare.jsonl")
    write_rollouts(run / "rollouts" / "step_000001.parquet", step[1], 1)
    for source in (run, tmp_path / "bare.jsonl"):
        page = show(source)
        assert page.locator("article").count() == 3
        winner = page.locator("article").first
        assert winner.locator(".response").all_text_contents() == ["first", *["more"] * 7]
        for fact in ("advantage 0.7071", "task tools", "20 tokens in 10 rows", "and 2 more rows"):
            assert winner.get_by_text(fact).is_visible()
        page.select_option("#task", "sums")
        assert page.locator(".response").all_text_contents() == ["sum"]
    assert traces(page, "task/tools/reward/mean") == [[0.5]]


@pytest.fixture
def two_arms(tmp_path):
    """Two arms of two seeds. One arm begins to filter after its first step."""
    groups, texts = [(1, [(1, 2), (0, 8)]), (2, [(1, 5), (0, 8)])], ["two", "again AGAIN", "five", "honest"]
    training = samples(groups, response_text=texts, looping=[0, 1, 0, 0], task=["a", "a", "b", "b"])
    for arm, filtering in (("plain", "false"), ('=say("when", then)', "true")):
        for seed in (0, 1):
            run = store_run(tmp_path / "sweep" / arm / f"seed-{seed}", training, f"run.seed={seed}", steps=1)
            held_out = samples([(1, [(1, 2)]), (2, [(seed, 4)])], response_text=["easy", "hard"])
            store_run(
                run, training, f"run.seed={seed}", f"mask.overlong_filtering={filtering}", validation=held_out
            )
    return tmp_path / "sweep"


def test_samples_filter_by_ending_text_and_split(show, two_arms):
    page = show(two_arms)
    responses = page.locator(".response")
    assert traces(page, "accuracy by cap")[2] == [0, 0.5, 0.75]
    assert traces(page, "difference in accuracy") == [[0] * 3]
    assert "from step 2, mask.overlong_filtering: false -> true" in page.locator("#changes").text_content()
    page.select_option("#ending", "truncated, looping")
    assert responses.all_text_contents() == ["again AGAIN"] * 2
    page.select_option("#ending", "truncated, not looping")
    assert responses.all_text_contents() == ["honest"] * 2
    page.select_option("#ending", "all")
    page.fill("#search", "N ag")
    page.press("#search", "Enter")
    assert responses.all_text_contents() == ["again AGAIN"] * 2
    page.fill("#search", "")
    page.select_option("#split", "validation")
    assert (
        responses.all_text_contents() == ["easy", "hard"]
        and page.locator("article").get_by_text("difficulty 2").is_visible()
    )


def test_charts_and_samples_can_be_downloaded(show, two_arms, tmp_path):
    def fetch(button):
        with page.expect_download() as download:
            button.click()
        return download.value.path().read_bytes()

    def table(content):
        rows = csv.DictReader(content.decode().splitlines())
        return {(row["chart"], row["arm"], row["part"], row["x"]): float(row["value"]) for row in rows}

    page = show(two_arms)
    write_report([two_arms], tmp_path / "report.csv")
    ours, whole = (
        table(fetch(page.get_by_text("download all charts as CSV"))),
        table((tmp_path / "report.csv").read_bytes()),
    )
    assert {key[1] for key in ours} == {"plain", """'=say("when", then)"""}
    assert ours == pytest.approx({key: whole[key] for key in ours}, rel=1e-5)
    assert {key[0] for key in whole.keys() - ours.keys()} == {"accuracy by cap"}  # where its stairs are flat
    first = page.locator("figure").first
    assert {key[0] for key in table(fetch(first.get_by_role("button", name="csv")))} == {"reward/mean"}
    assert b">plain<" in fetch(first.get_by_role("button", name="svg"))
    assert fetch(first.get_by_role("button", name="png")).startswith(b"\x89PNG")
    page.select_option("#task", "b")
    lines = fetch(page.get_by_text("download these samples")).splitlines()
    assert [json.loads(line)["response_text"] for line in lines] == ["five", "honest"] * 2


def test_a_thousand_steps_of_long_texts_stay_under_20_mb(tmp_path):
    texts = ["".join(random.Random(seed).choices(string.printable + "<漢" * 50, k=9000)) for seed in range(4)]
    write_report([write_run(tmp_path / "run", steps=1000, texts=texts)], tmp_path / "report.html")
    assert 10**7 < (tmp_path / "report.html").stat().st_size < 2 * 10**7


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(InputError, match="nowhere"):
        write_report([tmp_path / "nowhere"], tmp_path / "report.html")
    with pytest.raises(InputError, match="must end in"):
        write_report([tmp_path], tmp_path / "metrics.jsonl")
