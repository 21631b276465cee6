"""Keeping each finished job's result in a file, so that a stopped benchmark carries on."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from joblib import Parallel, delayed

Row = dict[str, Any]


def results_of(
    run: Callable[..., Row], jobs: Iterable[Row], path: Path, processes: int = 1
) -> pd.DataFrame:
    """A row for each job, in their order, with its keywords and what `run` gives for them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    jobs, done = list(jobs), [json.loads(line) for line in path.read_text().splitlines()]

    def row_of(job: Row) -> Row | None:
        return next((row for row in done if job.items() <= row.items()), None)

    left = [delayed(_row)(run, job) for job in jobs if row_of(job) is None]
    for row in Parallel(processes, batch_size=1, return_as="generator_unordered")(left):
        done.append(row)
        with path.open("a") as file:
            print(json.dumps(row), file=file)
    return pd.DataFrame(map(row_of, jobs))


def _row(run: Callable[..., Row], job: Row) -> Row:
    return job | run(**job)
