"""Writes the key tables of docs/configuration.md from the schema: `python tools/config_docs.py`."""

import json
from pathlib import Path

from megarl.config import Config
from megarl.config.schema import TaskConfig
from megarl.config.schema.trainer import LayoutConfig

PAGE = Path(__file__).parent.parent / "docs" / "configuration.md"
MARK = "<!-- The rest is written by tools/config_docs.py. -->\n"


def tables() -> str:
    defaults, lines = Config(), []
    for section, values in defaults.model_dump(mode="json").items():
        lines += ["", f"## {section}", ""]
        keys = type(getattr(defaults, section))
        if section == "tasks":
            keys, values = TaskConfig, TaskConfig().model_dump(mode="json")
            lines += ["Each [task](tasks.md) has these, under its name:", ""]
        if section == "critic":
            values = {
                key: value for key, value in values.items() if key in type(defaults.critic).__annotations__
            }
            lines += ["The critic has all of the actor's keys, with values of its own, and these:", ""]
        if section == "reference":
            lines += ["The [reference](objectives.md#the-reference) has the same keys as the teacher."]
            continue
        if section == "teacher":
            values = {key: value for key, value in values.items() if key in keys.__annotations__}
            layout = ", ".join(f"`{key}`" for key in LayoutConfig.model_fields)
            lines += [f"The teacher has the actor's {layout}, with values of its own, and these:", ""]
        lines += ["| key | default | meaning |", "|---|---|---|"]
        for key, value in values.items():
            field = keys.model_fields[key]
            schema = keys.model_json_schema()["properties"][key]
            choices = ", ".join(f"`{choice}`" for choice in schema.get("items", schema).get("enum", []))
            default = "" if value in (None, [], {}, "") else f"`{json.dumps(value).strip('"')}`"
            lines.append(
                f"| `{key}` | {default} | {field.description}{f' From {choices}.' if choices else ''} |"
            )
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
