import re
import runpy
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.config.keys import KINDS

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path for path in (ROOT / "recipes").rglob("*.yaml") if path.stem != "base")


def test_the_configuration_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "config_docs.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/config_docs.py"


@pytest.mark.parametrize(
    ("key", "ending"),
    [
        ("lora_rank", "| fixed |"),
        ("tp", "| free |"),
        ("shuffle", "| fixed | yes |"),
        ("samples_per_prompt", "| affects learning | no |"),
    ],
)
def test_the_key_tables_say_what_a_resume_and_a_task_may_do(key, ending):
    lines = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8").splitlines()
    assert any(line.startswith(f"| `{key}` |") and line.endswith(ending) for line in lines)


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
