#!/usr/bin/env python3
"""Fits the slowdown of each Vulkan route to times from an H100, for src/backends/vulkan/defaults.c.

    packmul bench --cases benchmarks/fitting.tsv --route '*' --json > sweep.json    # on the GPU
    cmake --build build --target vulkan_estimates
    fit_slowdowns.py sweep.json

Only how the routes of one case compare matters, so the sweeps may come from several runs.
Routes that are always far behind the best get no useful fit. So fit those that serve a stricter
precision or a plainer GPU among themselves, as with --route 'vector_f32*,rowwise*,tiled_f32*'.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CASE_FIELDS = ("format", "m", "n", "k", "batch", "experts", "used")
# The planner is taken to choose at random among routes whose estimates are about this close, so
# that no slowdown is fitted to a hair.
DOUBT = 0.01
# How much a mean error of the estimates counts beside the time that wrong choices lose.
ERROR_WEIGHT = 0.3
Floats = NDArray[np.float64]


@dataclass
class Sweep:
    """Each table is cases by routes, with NaN where a route was not timed."""

    cases: list[str]
    routes: list[str]
    measured: Floats
    fixed: Floats
    scaled: Floats

    def log_estimates(self, slowdowns: Floats) -> Floats:
        return np.log(self.fixed + self.scaled * slowdowns)

    def log_losses(self) -> Floats:
        """Of each route's time over its case's best."""
        best: Floats = np.nanmin(self.measured, axis=1, keepdims=True)
        return np.log(self.measured / best)


def describe(row: dict[str, Any]) -> str:
    is_unpacked = row["class"] == "attention"
    return " ".join(str(row[field]) for field in CASE_FIELDS) + f" {int(is_unpacked)}"


def read_sweep(files: list[Path], patterns: list[str], estimator: Path) -> Sweep:
    times: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
    for number, file in enumerate(files):
        for row in json.loads(file.read_text())["results"]:
            if row["device_microseconds"] and any(fnmatch(row["route"], p) for p in patterns):
                times[number, describe(row)][row["route"]] = row["device_microseconds"]
    if not times:
        sys.exit(f"the sweeps have no time for a route that matches {','.join(patterns)}")
    routes = sorted({route for case in times.values() for route in case})
    measured = np.array([[case.get(route, np.nan) for route in routes] for case in times.values()])
    cases, timed = [case for _, case in times], np.nonzero(~np.isnan(measured))
    lines = "".join(f"{routes[r]} {cases[c]}\n" for c, r in zip(*timed, strict=True))
    done = subprocess.run([estimator], input=lines, stdout=subprocess.PIPE, text=True, check=True)
    fixed, scaled = measured.copy(), measured.copy()
    fixed[timed], scaled[timed] = np.array(done.stdout.split(), float).reshape(-1, 2).T
    return Sweep(cases, routes, measured, fixed, scaled)


def badness(sweep: Sweep, slowdowns: Floats) -> float:
    estimates, losses = sweep.log_estimates(slowdowns), sweep.log_losses()
    odds = np.exp((np.nanmin(estimates, axis=1, keepdims=True) - estimates) / DOUBT)
    regret = np.mean(np.nansum(odds * losses, axis=1) / np.nansum(odds, axis=1))
    nearness = np.exp(-4 * losses)  # a route that is far behind needs no good estimate
    errors = np.abs(estimates - np.log(sweep.measured))
    return float(regret + ERROR_WEIGHT * np.nansum(nearness * errors) / np.nansum(nearness))


def fit(sweep: Sweep) -> Floats:
    """Moves one slowdown at a time to its best value, until none moves."""
    choices = np.arange(50, 201) / 100
    slowdowns = np.ones(len(sweep.routes))
    while True:
        before = slowdowns.copy()
        for route in range(len(slowdowns)):
            trials = np.tile(slowdowns, (len(choices), 1))
            trials[:, route] = choices
            slowdowns = min([slowdowns, *trials], key=lambda trial: badness(sweep, trial))
        if np.array_equal(slowdowns, before):
            return slowdowns


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--route", default="*", help="patterns, with commas between; default: all")
    built = Path(__file__).resolve().parents[1] / "build/vulkan_estimates"
    parser.add_argument("--estimator", type=Path, default=built, help="default: %(default)s")
    options = parser.parse_args()
    sweep = read_sweep(options.sweeps, options.route.split(","), options.estimator)
    slowdowns = fit(sweep)
    chosen = np.nanargmin(sweep.log_estimates(slowdowns), axis=1)
    losses = sweep.log_losses()[np.arange(len(chosen)), chosen]
    for index, route in enumerate(sweep.routes):
        print(f'{{"{route}", {slowdowns[index]:.2f}}}, /* chosen {np.sum(chosen == index)} */')
    print(f"The choices take {np.exp(np.mean(losses)):.3f} times the best routes' time. The worst:")
    for case in np.argsort(-losses)[:10]:
        print(f"{np.exp(losses[case]):.3f} {sweep.cases[case]} {sweep.routes[chosen[case]]}")


if __name__ == "__main__":
    main()
