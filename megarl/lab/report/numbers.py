"""The charts as one table, with a row for each point."""

import csv
import io

from megarl.lab.report.chart import Chart

POINT_COLUMNS = ("x", "value", "std", "low", "high", "seeds", "prompts")


def as_csv(charts: list[Chart]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["chart", "arm", "part", *POINT_COLUMNS])
    for chart in charts:
        for series in chart.series:
            columns = [getattr(series, name) or [None] * len(series.x) for name in POINT_COLUMNS]
            writer.writerows(
                [chart.name, series.arm, series.part, *point] for point in zip(*columns, strict=True)
            )
    return text.getvalue().encode(errors="replace")
