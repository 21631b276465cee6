"""Time and memory of `pyro-mcd fit` and `pyro-mcd predict` as a CSV of mixed columns grows.

    python benchmarks/scaling.py

Each command is a process of its own. The smallest table shows what it costs to start one.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

ROWS = 1000, 100_000, 300_000, 1_000_000
BATCH_SIZE, FEWEST_STEPS = 128, 500
FIXED = "--guide dropout --hidden 50 --ensemble 1 --drop-rate 0.02 --lengthscale 1"
FIXED += " --likelihood gaussian"


def write_table(rows: int, path: Path) -> None:
    """Eight numbers with gaps, two categories, a flag, a date, an identifier and a target."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows, 8)).round(4)
    table = pd.DataFrame(numbers).add_prefix("x").mask(rng.random(numbers.shape) < 0.02)
    for name, count in (("colour", 5), ("town", 20)):
        table[name] = rng.choice([f"{name} {level}" for level in range(count)], rows)
    table["open"] = rng.choice(["yes", "no"], rows)
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=rows), "D")
    table["id"] = np.arange(rows)
    table["y"] = (np.sin(numbers[:, 0]) + numbers[:, 1] + rng.normal(size=rows)).round(4)
    table.to_csv(path, index=False)


def cost(*arguments: object) -> str:
    command = [Path(sys.executable).with_name("pyro-mcd"), *map(str, arguments)]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{time.perf_counter() - start:.1f} | {megabytes:.0f}"


def main() -> None:
    print("| rows | file, MB | fit, s | fit, MB | predict, s | predict, MB |")
    with tempfile.TemporaryDirectory() as folder:
        data, model, out = (Path(folder, name) for name in ("data.csv", "model", "out.csv"))
        for rows in ROWS:
            # In a worker, since a child's peak memory starts from its parent's.
            Parallel(2)([delayed(write_table)(rows, data)])
            steps = max(FEWEST_STEPS, rows // BATCH_SIZE)
            fit = cost(
                "fit",
                data,
                "--target=y",
                "--drop=id",
                f"--steps={steps}",
                "--out",
                model,
                *FIXED.split(),
            )
            predict = cost("predict", model, data, "--draws=100", "--out", out)
            size = data.stat().st_size / 1e6
            print(f"| {rows:,} | {size:.0f} | {fit} | {predict} |", flush=True)


if __name__ == "__main__":
    main()
