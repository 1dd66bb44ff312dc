"""For each model, vLLM's best recorded time over the plug-in's, as a geometric mean over steps and prefills.

python benchmarks/vllm_speedups.py RECORDED.csv LOG ...

RECORDED.csv has the columns card, model, point, prefill_ms and step_ms. A log is that of one run with the plug-in: a
line `START {json}` with the card, and for each point a line `ROW {json}` with the other columns.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

PHASES = ("prefill_ms", "step_ms")


def lines_of(log: Path, kind: str) -> list[dict[str, Any]]:
    return [json.loads(line.removeprefix(kind)) for line in log.read_text().splitlines() if line.startswith(f"{kind} ")]


def speedups(log: Path, recorded: list[dict[str, str]]) -> dict[str, float]:
    """Only times from the same kind of card count."""
    [start] = lines_of(log, "START")
    peers = [row for row in recorded if row["card"] in start["card"] and row["model"] == start["model"]]
    found = {}
    for row in lines_of(log, "ROW"):
        for phase in PHASES:
            if times := [float(peer[phase]) for peer in peers if peer["point"] == row["point"] and peer[phase]]:
                found[f"{row['point']} {phase.removesuffix('_ms')}"] = min(times) / row[phase]
    if not found:
        raise SystemExit(f"{log}: no point of {start['model']} is recorded on {start['card']}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recorded", type=Path)
    parser.add_argument("logs", type=Path, nargs="+")
    args = parser.parse_args()
    recorded = list(csv.DictReader(args.recorded.read_text().splitlines()))
    for log in args.logs:
        found = speedups(log, recorded)
        cells = ", ".join(f"{name} {value:.2f}" for name, value in found.items())
        print(f"{log.stem}: {geometric_mean(found.values()):.2f} ({cells})")


if __name__ == "__main__":
    main()
