"""Writes the tables of docs/migration.md from other_trainers.yaml: `python tools/migration_docs.py`."""

from pathlib import Path

from megarl.config.other_trainers import TRAINERS, read_table

PAGE = Path(__file__).parent.parent / "docs" / "migration.md"
MARK = "<!-- The rest is written by tools/migration_docs.py. -->\n"


def cell(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def tables() -> str:
    lines = []
    for topic, rows in read_table().items():
        lines += ["", f"## {topic}", "", f"| megarl | {' | '.join(TRAINERS.values())} | note |"]
        lines.append("|---" * (len(TRAINERS) + 2) + "|")
        for row in rows:
            cells = [cell(row.ours) or "none", *map(cell, row.theirs.values()), row.note]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
