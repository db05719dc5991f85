import re
import runpy
from pathlib import Path

import pytest

from megarl.config import load_config
from megarl.config.resume import MAY_CHANGE

ROOT = Path(__file__).parents[2]
RECIPES = sorted(path for path in (ROOT / "recipes").rglob("*.yaml") if path.stem != "base")


def test_the_configuration_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "config_docs.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/config_docs.py"


def test_the_keys_that_a_resumed_run_may_change_are_listed():
    page = (ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    assert [key for key in MAY_CHANGE if f"`{key.rpartition('.')[2]}`" not in page] == []


def test_links_lead_to_files():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipes_load_without_a_warning(recipe, caplog):
    assert load_config(recipe).model.path
    assert caplog.messages == []
