"""Keeping each finished job's result in a file, so that a stopped benchmark carries on."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd


def results_of(
    run: Callable[..., dict[str, Any]], jobs: Iterable[dict[str, Any]], path: Path
) -> pd.DataFrame:
    """A row for each job, with its keywords and what `run` gives for them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    done, rows = [json.loads(line) for line in path.read_text().splitlines()], []
    for job in jobs:
        if (row := next((row for row in done if job.items() <= row.items()), None)) is None:
            row = job | run(**job)
            with path.open("a") as file:
                print(json.dumps(row), file=file)
        rows.append(row)
    return pd.DataFrame(rows)
