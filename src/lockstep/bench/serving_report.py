"""The files that a serving benchmark leaves: JSON, and a page that plots speed per user against throughput."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.bench import serving
from lockstep.client.connection import ServedModel
from lockstep.client.reports import write_html, write_json

FORMAT = "lockstep-bench-serving"
VERSION = 1


def write_reports(
    path: Path, served: ServedModel, settings: dict[str, Any], points: Sequence[serving.LoadResult], backend: str
) -> None:
    """`path` is the JSON file. The page goes beside it."""
    write_json(path, {"format": FORMAT, "version": VERSION, "served": served, "settings": settings, "points": points})
    marks = [(point.user_speed, point.output_throughput, str(point.load)) for point in points if point.user_speed]
    write_html(
        path.with_suffix(".html"),
        "lockstep.bench",
        "serving.html",
        served=served,
        settings=settings,
        table=serving.table(points),
        turn_tables=[(point.load, serving.turn_table(point)) for point in points if point.turns],
        printed=["\n".join(serving.lines(point, backend)) for point in points],
        marks=marks,
        x_ticks=ticks(max((x for x, _, _ in marks), default=1)),
        y_ticks=ticks(max((y for _, y, _ in marks), default=1)),
    )


def ticks(largest: float) -> list[float]:
    """Round numbers from 0 to beyond `largest`, with room for its label."""
    reach = 1.15 * largest
    unit = 10.0 ** math.floor(math.log10(reach / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 6 * unit * factor >= reach)
    return [step * index for index in range(math.ceil(reach / step) + 1)]
