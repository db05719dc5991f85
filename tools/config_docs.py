"""Writes the key tables of docs/configuration.md from the schema: `python tools/config_docs.py`."""

import json
from pathlib import Path

from megarl.config.keys import SECTION_TYPES
from megarl.config.schema.section import Resume, Section, Trait
from megarl.config.schema.tasks import TASK_SECTIONS, TaskConfig
from megarl.config.schema.trainer import LayoutConfig

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"
MARK = "<!-- The rest is written by tools/config_docs.py. -->\n"
LEGEND = """
## All keys

The column *on resume* says what a run that [resumes or forks](checkpoints.md) may do with a key:

- **fixed**: it must keep the checkpoint's value.
- **affects learning**: it may change, and the change is printed and recorded.
- **free**: it may change freely.

The column *per task* marks the keys that a [task](data.md#several-tasks-in-one-run) may set for itself.
"""
RESUME_WORDS = {Resume.FIXED: "fixed", Resume.ADJUSTABLE: "affects learning", Resume.FREE: "free"}


def row(section: type[Section], key: str) -> list[str]:
    default = section().model_dump(mode="json")[key]
    schema = section.model_json_schema()["properties"][key]
    meaning = " ".join(str(section.model_fields[key].description).split())
    if choices := schema.get("items", schema).get("enum"):
        meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
    is_a_section = section is TaskConfig and key in TASK_SECTIONS
    return [
        f"`{key}`",
        "" if default in (None, [], {}, "") else f"`{json.dumps(default).strip('"')}`",
        meaning,
        "as each key" if is_a_section else RESUME_WORDS[Resume.among(section.traits(key))],
    ]


def table(section: type[Section], keys: list[str]) -> str:
    headings = ["key", "default", "meaning", "on resume"]
    rows = [row(section, key) for key in keys]
    is_per_task = [Trait.PER_TASK in section.traits(key) for key in keys]
    if any(is_per_task):
        headings.append("per task")
        rows = [[*cells, "yes" if mark else "no"] for cells, mark in zip(rows, is_per_task, strict=True)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))


def describe_section(name: str, section: type[Section]) -> str:
    """A section that repeats the actor's keys lists only those that it adds."""
    own_keys = list(section.__annotations__)
    if name == "critic":
        intro = "The critic has the actor's keys except `stream_update`, with values of its own, and these:"
        return f"{intro}\n\n{table(section, own_keys)}"
    if name == "teacher":
        layout = ", ".join(f"`{key}`" for key in LayoutConfig.model_fields)
        intro = f"The teacher has the actor's {layout}, with values of its own. Its `fp8` is fixed on resume."
        return f"{intro} It also has these:\n\n{table(section, own_keys)}"
    if name == "reference":
        return "The [reference](objectives.md#the-reference) has the same keys as the teacher.\n"
    if name == "tasks":
        intro = (
            "Each [task](data.md#several-tasks-in-one-run) has these keys, under its name. "
            "A resume cannot add or remove a task."
        )
        return f"{intro}\n\n{table(section, own_keys)}"
    return table(section, list(section.model_fields))


def tables() -> str:
    sections = SECTION_TYPES | {"tasks": TaskConfig}
    return LEGEND + "".join(
        f"\n## {name}\n\n{describe_section(name, each)}" for name, each in sections.items()
    )


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
