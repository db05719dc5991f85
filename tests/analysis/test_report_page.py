"""The report, as headless Chromium shows it."""

import contextlib
import csv
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas
import pytest
import tokenizers
from playwright.sync_api import expect, sync_playwright

from megarl.algorithms import add_advantages, apply_mask
from megarl.analysis.replay import scored_steps
from megarl.analysis.report import write_report
from megarl.batch import Batch
from megarl.batch.rollout_files import write_rollouts
from megarl.chat.images import ImageStore
from megarl.config import load_config
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.loggers import MetricsLog
from megarl.runs.run_folder import RunFolder
from tests.support.image_inputs import picture
from tests.support.long_run import CAP, FAILING_STEP, store_long_run
from tests.support.stored_runs import samples, store_run, store_supervised_run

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
def page(browser):
    """A page that fails the test if it raises an error or loads anything but a local file."""
    page, problems = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url)
    )
    yield page
    assert not problems and page.evaluate("window.hit") is None
    page.close()


@pytest.fixture
def show(page, tmp_path):
    def show(*runs):
        write_report(runs, tmp_path / "report.html")
        page.goto("about:blank")  # else it would be a reload, which keeps the filters
        page.goto((tmp_path / "report.html").as_uri())
        return page

    return show


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """The report of 200 steps of long responses, and their samples as pandas reads them."""
    folder = tmp_path_factory.mktemp("long")
    run = store_long_run(folder / "runs" / "long")
    write_report([run], folder / "report.html")
    columns = ["step", "reward", "truncated", "sample_mask", "response_text"]
    return folder / "report.html", pandas.read_parquet(run / "rollouts", columns=columns)


@pytest.fixture
def long_page(page, long_run):
    page.goto(long_run[0].as_uri())
    return page


def chart(page, title):
    """Opens the chart's section if need be, and waits until it is drawn."""
    figure = page.locator("figure").filter(has=page.get_by_text(title, exact=True))
    if not figure.is_visible():
        page.locator("details.more").filter(has=figure).locator("> summary").click()
    figure.scroll_into_view_if_needed()
    expect(figure.locator("svg .trace").first).to_be_attached(timeout=30_000)
    return figure


def traces(page, title):
    return chart(page, title).locator(".plot").evaluate("plot => plot.data.map(trace => trace.y)")


def downloaded(button):
    with button.page.expect_download() as download:
        button.click()
    return download.value.path().read_bytes()


def downloaded_chart(page, title, file_format):
    chart(page, title).get_by_label(f"Download {title}", exact=True).click()
    return downloaded(page.get_by_role("button", name=f"Download {title} as {file_format}"))


def downloaded_samples(page):
    return [json.loads(line) for line in downloaded(page.locator("#save")).splitlines()]


def parts(page):
    return page.locator(".part").evaluate_all(
        "parts => parts.map(part => [part.classList[1], part.querySelector('pre').textContent])"
    )


def test_the_first_screen_says_whether_it_learns_and_what_was_masked(long_page, long_run):
    table = long_run[1]
    masked = f"{(table.sample_mask == 0).sum():,} of {len(table):,}"
    assert long_page.locator("#answers strong").all_text_contents() == ["Reward rose", f"{masked} samples"]
    rewards = table.groupby("step").reward.mean()
    row = long_page.locator("#runs tbody tr")
    assert f"{rewards.iloc[:20].mean():.3f} → {rewards.iloc[-20:].mean():.3f} ▲" in row.text_content()
    assert row.get_by_role("button").all_text_contents() == [
        f"truncated {table.truncated.sum()}",
        "reward_error 1",
    ]
    for on_first_screen in (row, long_page.locator("figure").first):
        expect(on_first_screen).to_be_in_viewport(ratio=1)
    assert long_page.locator("#charts h2").all_text_contents()[:3] == ["Learning", "Masks", "Curriculum"]
    assert long_page.locator("#curriculum figure:visible").count() == 2
    assert long_page.locator("figure:visible").count() <= 18
    assert traces(long_page, "data/retired_prompts") == [[0, 40, 80, 120, 160]]


def test_a_long_run_shows_true_totals_and_only_whole_samples(long_page, long_run):
    path, table = long_run
    assert path.stat().st_size < 2 * 10**7
    long_page.select_option("#ending", "truncated")
    held, total = downloaded_samples(long_page), table.truncated.sum()
    assert 50 < len(held) < total and {sample["length"] for sample in held} == {CAP}
    assert long_page.locator("#count").text_content() == (
        f"{total} of 4,800 stored samples. This page holds {len(held)} of them, whole."
    )
    assert {sample["parts"][1]["text"] for sample in held} <= set(table.response_text)
    steps = {sample["step"] for sample in held}
    assert {step // 50 for step in steps} >= {0, 1, 2, 3}
    assert {"1", "200"} <= set(long_page.locator("#step option").all_text_contents())

    middle = re.search(r"\(halfway through .*\)", held[-1]["parts"][1]["text"])[0]
    long_page.fill("#search", middle.upper())
    assert long_page.locator("mark").all_text_contents() == [middle]
    unseen = f"found 1 among the {len(held)} in this page. It could not see the other {total - len(held)},"
    assert unseen in long_page.locator("#count").text_content()
    long_page.locator(".model button").first.click()
    assert long_page.locator(".model pre").text_content() == held[-1]["parts"][1]["text"]


def test_a_rare_reason_leads_to_its_sample_which_explains_its_reward_and_survives_back(long_page):
    def check():
        assert long_page.locator("#reason").input_value() == "reward_error"
        assert long_page.locator("article strong").all_text_contents() == [f"step {FAILING_STEP}, group 1"]

    long_page.get_by_role("button", name="reward_error 1").click()
    expect(long_page.locator("article")).to_be_in_viewport()
    check()
    facts = dict(zip(*(long_page.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
    assert (facts["reward"], facts["ground truth"]) == ("none", "101")
    assert facts["error"].startswith("TimeoutError") and facts["rationale"].startswith("The response gives")
    long_page.get_by_role("link", name="Masks").click()
    long_page.goto("about:blank")
    long_page.go_back()
    check()
    long_page.select_option("#reason", "")
    long_page.select_option("#outcome", "right")
    assert long_page.locator("article").first.get_by_text("accuracy 1", exact=True).is_visible()


def test_a_zoomed_chart_downloads_as_on_screen(long_page):
    figure = chart(long_page, "reward/mean")
    raw, smooth = traces(long_page, "reward/mean")
    assert len(raw) == 200 and smooth[100] == pytest.approx(sum(raw[95:106]) / 11)
    box = figure.locator(".nsewdrag").bounding_box()
    middle = box["y"] + box["height"] / 2
    long_page.mouse.move(box["x"] + box["width"] * 0.4, middle)
    long_page.mouse.down()
    long_page.mouse.move(box["x"] + box["width"] * 0.6, middle, steps=4)
    long_page.mouse.up()
    expect(figure.locator(".xtick").first).not_to_have_text("50")
    image = ElementTree.fromstring(downloaded_chart(long_page, "reward/mean", "SVG"))
    ticks = [int("".join(tick.itertext())) for tick in image.iterfind(".//*[@class='xtick']")]
    assert 78 < min(ticks) < max(ticks) < 122 and "moving average of 11 points" in set(image.itertext())
    rows = list(csv.DictReader(downloaded_chart(long_page, "reward/mean", "CSV").decode().splitlines()))
    assert 35 < len(rows) < 45 and all(float(row["value"]) == raw[int(row["x"]) - 1] for row in rows)
    figure.locator(".nsewdrag").dblclick(force=True)
    expect(figure.locator(".xtick").first).to_have_text("50")
    long_page.get_by_label("Smooth long curves").uncheck()
    assert traces(long_page, "reward/mean") == [raw]


def test_nine_arms_with_long_names_are_usable_on_a_phone(show, page, tmp_path):
    batch = samples([(level, [(1, 2), (0, 8)]) for level in ("hard", "easy", "medium")])
    for n in range(9):
        name = f"qwen2.5-72b-dapo,rollout.max_new_tokens=8000,algorithm.estimator=grpo,actor.lr={n + 1}e-06"
        store_run(
            tmp_path / "sweep" / name / "seed-0", batch, "mask.overlong_filtering=true", validation=batch
        )
    page.set_viewport_size({"width": 390, "height": 844})
    show(tmp_path / "sweep")
    expect(page.locator("#answers")).to_be_in_viewport(ratio=1)
    assert page.locator("tbody th").all_text_contents() == [f"…actor.lr={n + 1}e-06" for n in range(9)]
    colours = chart(page, "reward/mean").locator(".plot").evaluate("p => p.data.map(t => t.line.color)")
    assert len(set(colours)) == 9
    assert chart(page, "reward/mean").locator(".xtick").all_text_contents() == ["1", "2"]
    ticks = chart(page, "share masked, by difficulty").locator(".xtick")
    assert ticks.all_text_contents() == ["easy", "medium", "hard"]
    page.get_by_role("link", name="Samples").click()
    page.locator("#search").click(trial=True)  # which fails if anything covers it
    assert page.locator(".prompt").first.bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    names = page.locator(".menu :is(button, summary)").evaluate_all("all => all.map(one => one.ariaLabel)")
    assert len(set(names)) == len(names) > 0


def test_observations_are_marked_by_the_mask_whatever_the_text_claims(show, tmp_path):
    words = ["?", "ask", "call", "result", "7", "9"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "?"))
    turns = [("assistant", "call"), ("tool", "result 7"), ("assistant", "result 9")]  # the last is made up
    earlier = [("user", "an example"), ("assistant", "its answer"), ("user", "ask")]
    messages = json.dumps([{"role": role, "content": text} for role, text in earlier + turns])
    fields = {"prompt_text": ["ask"], "response_text": ["call result 7 result 9"]}
    fields |= {"response_ids": [[2, 3, 4, 3, 5]], "response_mask": [[1, 0, 0, 1, 1]]}
    marked = [["prompt", "ask"], ["model", "call"], ["observation", "result 7"], ["model", "result 9"]]

    run = store_run(tmp_path / "a", samples([(None, [(1, 5)])], **fields), steps=1)
    assert parts(show(run)) == [["prompt", "ask"], ["unmarked", "call result 7 result 9"]]
    (folder := run / "checkpoints" / "step_000001" / "huggingface").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert parts(show(run)) == marked
    run = store_run(tmp_path / "b", samples([(None, [(1, 5)])], messages=[messages], **fields), steps=1)
    assert parts(show(run)) == marked


def test_seeds_make_a_band_and_arms_can_be_hidden(show, tmp_path):
    for seed, reward in enumerate([1, 3, 5]):
        write_run(tmp_path / "sweep" / "plain" / f"seed-{seed}", f"run.seed={seed}", reward=reward)
    running = write_run(tmp_path / "<i>other", "mask.overlong_filtering=true", steps=2)
    with (running / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    page = show(tmp_path / "sweep", running)
    assert page.locator("#arms span").all_text_contents() == ["sweep/plain (3 seeds)", "<i>other"]
    assert traces(page, "reward/mean") == [[0.5] * 3, [1.5] * 3, [1] * 3, [0.5] * 2]
    assert traces(page, "reward/<b>bold</b>") and traces(page, "seconds per step, by phase") == [[2], [2]]
    page.get_by_role("button", name="3 seeds of sweep/plain").click()
    assert page.locator("tr.seed:visible td:nth-child(3) strong").all_text_contents() == [
        "0.500",
        "1.000",
        "1.500",
    ]
    assert not page.locator("#curriculum").count()
    page.get_by_label("sweep/plain (3 seeds)").uncheck()
    assert traces(page, "mask/num_truncated_filtered") == [[1, 1]]


def test_samples_are_text_and_filter_by_step_and_reason(show, tmp_path):
    page = show(write_run(tmp_path / "run", "mask.overlong_filtering=true"))
    responses = page.locator(".model pre")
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
    assert page.locator(".model pre").all_text_contents() == ["lost"]
    assert page.get_by_text("3 turns").is_visible() and page.locator("#turns-and-tools").is_visible()
    assert page.locator(".reason").all_text_contents() == ["masked: out_of_turns"]


def test_a_rollout_file_and_a_run_before_its_first_step_can_be_shown(show, tmp_path):
    rows = [{"group": "q", "prompt_ids": [1], "response_ids": [5, 6], "reward": r} for r in (1, 0, None)]
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = show(tmp_path / "bare.jsonl")
    assert traces(page, "reward/mean") == [[0.5]]
    assert page.locator(".model pre").all_text_contents() == ["5 6"] * 3
    assert page.locator(".reason").all_text_contents() == ["masked: reward_error"]
    (tmp_path / "new" / "logs").mkdir(parents=True)
    assert show(tmp_path / "new").get_by_text("No step has finished yet").is_visible()
    assert show(store_supervised_run(tmp_path / "sft")).get_by_text("1 of 3 samples").is_visible()


def test_an_episode_is_one_sample_and_tasks_have_charts_and_a_filter(show, tmp_path):
    def row(group, episode, reward, text):
        task = "sums" if group else "tools"
        ids = {"prompt_ids": [1], "response_ids": [5, 6], "response_text": text}
        ids["prompt_text"] = f"system\nuser\n{text}?"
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
        winner.get_by_role("button", name="show 12 more parts").click()
        assert winner.locator(".model pre").all_text_contents() == ["first", *["more"] * 9]
        assert winner.locator(".prompt pre").last.text_content() == "more?"
        assert downloaded_samples(page)[0]["parts"][-2]["text"] == "system\nuser\nmore?"
        for fact in ("0.7071", "task tools", "20 tokens", "row 10 of 10, after 2 lines"):
            assert winner.get_by_text(fact).is_visible()
        page.select_option("#task", "sums")
        assert page.locator(".model pre").all_text_contents() == ["sum"]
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
    responses = page.locator(".model pre")
    assert traces(page, "accuracy by cap")[2] == [0, 0.5, 0.75]
    assert traces(page, "difference in accuracy") == [[0] * 3]
    assert "from step 2, mask.overlong_filtering: false -> true" in page.locator("#changes").text_content()
    page.select_option("#ending", "truncated, looping")
    assert responses.all_text_contents() == ["again AGAIN"] * 2
    page.select_option("#ending", "truncated, not looping")
    assert responses.all_text_contents() == ["honest"] * 2
    page.select_option("#ending", "")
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
    def table(content):
        rows = csv.DictReader(content.decode().splitlines())
        return {(row["chart"], row["arm"], row["part"], row["x"]): float(row["value"]) for row in rows}

    page = show(two_arms)
    write_report([two_arms], tmp_path / "report.csv")
    ours, whole = (
        table(downloaded(page.get_by_text("All charts as CSV"))),
        table((tmp_path / "report.csv").read_bytes()),
    )
    assert {key[1] for key in ours} == {"plain", """'=say("when", then)"""}
    assert ours == pytest.approx({key: whole[key] for key in ours}, rel=1e-5)
    assert {key[0] for key in whole.keys() - ours.keys()} == {"accuracy by cap"}  # where its stairs are flat
    difference = ElementTree.fromstring(downloaded_chart(page, "difference in accuracy", "SVG"))
    note = """minus the baseline's (=say("when", then)), with 95% confidence intervals"""
    assert note in " ".join(difference.itertext()) and "plain" in set(difference.itertext())
    rows = list(csv.DictReader(downloaded_chart(page, "difference in accuracy", "CSV").decode().splitlines()))
    assert {row["chart"] for row in rows} == {"difference in accuracy"} and note in rows[0]["note"]
    assert downloaded_chart(page, "reward/mean", "PNG").startswith(b"\x89PNG")
    page.select_option("#task", "b")
    assert [sample["parts"][1]["text"] for sample in downloaded_samples(page)] == ["five", "honest"] * 2


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(InputError, match="nowhere"):
        write_report([tmp_path / "nowhere"], tmp_path / "report.html")
    with pytest.raises(InputError, match="must end in"):
        write_report([tmp_path], tmp_path / "metrics.jsonl")


def test_each_image_is_shown_small_in_its_own_part_even_after_a_move(show, tmp_path):
    store = ImageStore(tmp_path / "run" / "images")
    images = [store.add(picture(0, 640, 320)), store.add(picture(1, 30, 20)), store.add(picture(2))]
    batch = Batch(
        group=[0],
        prompt_ids=[[1, 9]],
        response_ids=[[2, 9, 9, 3]],
        response_mask=[[1, 0, 0, 1]],
        reward=[1],
        images=[images],
        image_spans=[[(1, 2), (3, 4), (4, 5)]],
    )
    write_rollouts(write_run(tmp_path / "run", steps=1) / "rollouts" / "step_000001.parquet", batch, 1)
    Path(images[2]).unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    for source in (moved, moved / "rollouts" / "step_000001.parquet"):
        page = show(source)
        expect(page.locator(".part.prompt img")).to_have_js_property("naturalWidth", 160)
        expect(page.locator(".part.observation img")).to_have_js_property("naturalWidth", 30)
        expect(page.locator(".part.observation")).to_contain_text("cannot be read")
