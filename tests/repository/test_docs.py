import re
import runpy
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.config.comparing import MAY_CHANGE
from megarl.config.keys import KINDS

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path for path in (ROOT / "recipes").rglob("*.yaml") if path.stem != "base")


def test_the_configuration_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "config_docs.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/config_docs.py"


def listed_keys(page):
    """The whole keys in tables whose rows are `| sections | their keys, or all |`."""
    for sections, keys in re.findall(r"^\| (`.*`|a task) \| (.*) \|$", page, re.MULTILINE):
        keys, _, critics = re.sub(r"\(.*?\)", "", keys).partition("; the critic's")
        yield from (f"critic.{name}" for name in quoted(critics))
        if sections == "a task":
            yield from quoted(keys)
        for section in quoted(sections):
            yield from [section] if keys == "all" else (f"{section}.{name}" for name in quoted(keys))


def quoted(text):
    return re.findall(r"`(\w+)`", text)


def test_the_keys_that_a_resumed_run_may_change_are_listed_and_no_others():
    def among(names):
        return {key for key in (*KINDS, "weight") if key in names or key.partition(".")[0] in names}

    listed = set(listed_keys((ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")))
    assert among(listed) == among(MAY_CHANGE) | {"algorithm.teacher"}  # a server's address may change


def test_every_key_that_the_manual_names_exists():
    sections = "|".join({key.partition(".")[0] for key in KINDS})
    named = re.compile(rf"(?<![\w./-])(?:{sections})\.(?!py|yaml|json|safetensors)\w+(?=[`=.])")
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        if page.name != "migration.md":  # which names other trainers' too
            assert set(named.findall(page.read_text(encoding="utf-8"))) - KINDS.keys() == set(), page.name


def prose_of(page):
    """The page without its code blocks, in which `#` starts a comment and brackets are no link."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipes_load_without_a_warning(recipe, caplog):
    assert load_config(recipe).model.path
    assert caplog.messages == []
