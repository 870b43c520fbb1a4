#!/usr/bin/env python3
"""Makes the planner's table for a GPU, which corrects the cost model by measured times.

With no SWEEP, it times every route on the GPU, which must be idle. A SWEEP is the output of
`packmul bench --route '*' --json`, or a file of benchmarks/sweeps/. It writes the table to
src/plan/tables/ and the times to benchmarks/sweeps/. The next build uses the table.
"""

import argparse
import json
import lzma
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FITTED = ("cases.tsv", "fitting.tsv")
HELD_OUT = ("held_out.tsv", "held_out_f32.tsv")
CASE = ("format", "m", "n", "k", "batch", "experts", "used", "dtype")
# These routes take only a bf16 x, so they need a sweep of their own.
BF16_ROUTES = ("--route", "*_bf16.*", "--dtype", "bf16", "--class", "prefill")
# With few tokens, converting x is much of the work, so an f16 x has other winners on CUDA.
F16_CASES = ("--dtype", "f16", "-n", "1..128")
MOST_CASES = 512  # PM_MOST_CASES
Row = dict[str, Any]
Case = tuple[Any, ...]
Sweep = dict[str, Any]

# The routes that the planner may choose from, at each precision and on a plainer GPU.
SCALAR_FAMILIES = ("vector", "rowwise", "tiled", "fma")
CHOICES: dict[str, Callable[[Row], bool]] = {
    "all routes": lambda row: True,
    "precision f16": lambda row: row["precision"] in ("f16", "f32"),
    "precision f32": lambda row: row["precision"] == "f32",
    "no matrix units": lambda row: row["family"].startswith(SCALAR_FAMILIES),
}


def run_sweep(packmul: Path, device: str, cases: str, *more: str) -> Sweep:
    print(f"timing every route on {cases}", file=sys.stderr)
    command = [str(packmul), "bench", "--device", device, "--cases", str(HERE / cases), "--json"]
    # A GPU slows its clock while kernels compile, and needs this long a warm-up to recover.
    command += ["--route", "*", "--untuned", "--seconds", "0.05", "--warmup", "0.5", *more]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"packmul bench failed on {cases}")
    sweep: Sweep = json.loads(done.stdout)
    return sweep


def read_sweep(file: Path) -> Sweep:
    data = file.read_bytes()
    sweep: Sweep = json.loads(lzma.decompress(data) if file.suffix == ".xz" else data)
    return sweep


def time_of(row: Row) -> float:
    return float(row.get("device_microseconds") or row.get("microseconds") or 0)


def rows_by_case(sweeps: list[Sweep]) -> dict[Case, dict[str, Row]]:
    """Where a route was timed twice on a case, the shorter time counts."""
    cases: dict[Case, dict[str, Row]] = defaultdict(dict)
    for sweep in sweeps:
        for row in filter(time_of, sweep["results"]):
            if not row.get("modelled_microseconds"):
                sys.exit("a sweep has no modelled_microseconds; take it with this build of packmul")
            rows = cases[tuple(row[field] for field in CASE)]
            rows[row["route"]] = min(row, rows.get(row["route"], row), key=time_of)
    return cases


def warn_of_slow_cases(sweeps: list[Sweep]) -> None:
    """A slow clock spoils all or many routes of a case, which a table would then learn."""
    ratios = {
        case: sorted(time_of(row) / row["modelled_microseconds"] for row in rows.values())
        for case, rows in rows_by_case(sweeps).items()
    }
    every = [ratio for each in ratios.values() for ratio in each]
    usual = statistics.median(every or [1])
    for case, each in ratios.items():
        if each[len(each) * 3 // 4] > 2.5 * usual:
            print("warning: the GPU may have been busy or asleep during", *case, file=sys.stderr)


def listed_cases(name: str) -> set[Case]:
    lines = [line.split() for line in (HERE / name).read_text().splitlines() if line[:1] != "#"]
    sizes = [(cells[1], *map(int, cells[2:8])) for cells in lines if cells]
    return {(*each, dtype) for each in sizes for dtype in ("f32", "f16", "bf16")}


def compact(sweeps: list[Sweep]) -> Sweep:
    """Keeps what a table is made from, which leaves out the held-out cases."""
    devices = [sweep["device"] for sweep in sweeps]
    kinds = {(device["backend"], device.get("architecture")) for device in devices}
    if len(kinds) != 1 or not devices[0].get("architecture"):
        sys.exit("a table needs sweeps from GPUs of one architecture and one back end")
    held_out = {case for name in HELD_OUT for case in listed_cases(name)}
    cases = {case: rows for case, rows in rows_by_case(sweeps).items() if case not in held_out}
    if not 0 < len(cases) <= MOST_CASES:
        sys.exit(f"the sweeps have {len(cases)} cases, and a table takes 1 to {MOST_CASES}")
    results = [
        dict(zip(CASE, case, strict=True))
        | {
            "route": route,
            "device_microseconds": float(f"{time_of(row):.4g}"),
            "modelled_microseconds": float(f"{row['modelled_microseconds']:.4g}"),
        }
        for case in sorted(cases)
        for route, row in sorted(cases[case].items())
    ]
    device = {field: devices[0][field] for field in ("backend", "architecture", "name", "driver")}
    return {"device": device, "results": results}


def table_text(sweep: Sweep) -> str:
    """Returns an initializer of pm_table."""
    device, cases = sweep["device"], rows_by_case([sweep])
    routes = sorted({route for rows in cases.values() for route in rows})
    lines = [
        f"/* benchmarks/make_table.py wrote this from times on {device['name']}, with the driver",
        f" * {device['driver']}. Do not edit it. */",
        f'{{"{device["backend"]}", "{device["architecture"]}", (const char *const[]){{',
        *(f'"{route}",' for route in routes),
        "NULL}, (const pm_table_case[]){",
    ]
    for (format_name, *sizes, dtype), rows in cases.items():
        percents = {
            route: min(max(round(100 * time_of(row) / row["modelled_microseconds"]), 1), 65535)
            for route, row in rows.items()
        }
        cells = [statistics.median_high(percents.values()), *(percents.get(r, 0) for r in routes)]
        lines.append(
            f'{{"{format_name}", {", ".join(map(str, sizes))}, PM_{dtype.upper()}, '
            f"(const uint16_t[]){{{','.join(map(str, cells))}}}}},"
        )
    return "\n".join([*lines, "{.format = NULL}}},", ""])


def write_table(sweeps: list[Sweep], root: Path) -> None:
    sweep = compact(sweeps)
    name = f"{sweep['device']['backend']}-{sweep['device']['architecture']}"
    table, times = root / f"src/plan/tables/{name}.inc", root / f"benchmarks/sweeps/{name}.json.xz"
    for file in table, times:
        file.parent.mkdir(parents=True, exist_ok=True)
    table.write_text(table_text(sweep))
    times.write_bytes(lzma.compress(json.dumps(sweep).encode()))
    index = table.with_name("all.inc")
    tables = sorted(file.name for file in table.parent.glob("*-*.inc"))
    index.write_text("".join(f'#include "plan/tables/{file}"\n' for file in tables))
    print(f"wrote {table}, {index} and {times}")


def loss(rows: list[Row], estimate: str) -> float:
    return time_of(min(rows, key=lambda row: row[estimate])) / min(map(time_of, rows))


def print_losses(sweeps: list[Sweep]) -> None:
    cases = rows_by_case(sweeps)
    listed = {name: listed_cases(name) for name in FITTED + HELD_OUT}
    listed["other"] = set(cases).difference(*listed.values())
    print(f"{'cases':21} {'choice among':16} {'model':>7} {'planner':>7} {'worst':>7}")
    for name, members in listed.items():
        for choice, allows in CHOICES.items():
            field = {c: list(filter(allows, cases[c].values())) for c in cases if c in members}
            losses = {c: loss(rows, "estimated_microseconds") for c, rows in field.items() if rows}
            if not losses:
                continue
            bare = [loss(field[case], "modelled_microseconds") for case in losses]
            worst = max(losses, key=lambda case: losses[case])
            means = map(statistics.geometric_mean, (bare, losses.values()))
            figures = " ".join(f"{ratio - 1:7.1%}" for ratio in (*means, losses[worst]))
            print(f"{name:17} {len(losses):3} {choice:16} {figures} ", *worst)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="*", type=Path, metavar="SWEEP")
    parser.add_argument("--device", default="auto", help="the GPU to time; default: %(default)s")
    built = HERE.parent / "build/packmul"
    parser.add_argument("--packmul", type=Path, default=built, help="default: %(default)s")
    parser.add_argument("--root", type=Path, default=HERE.parent, help="the checkout to write to")
    parser.add_argument(
        "--losses",
        action="store_true",
        help="write nothing, and print how much longer the choices of the sweeping build take than "
        "the best routes: the geometric means by the model alone and by the planner, and its worst",
    )
    options = parser.parse_args()
    to_time = (FITTED[0], *HELD_OUT) if options.losses else FITTED
    try:
        sweeps = [read_sweep(file) for file in options.sweeps]
        sweeps = sweeps or [run_sweep(options.packmul, options.device, name) for name in to_time]
        if not options.sweeps and not options.losses and sweeps[0]["device"]["backend"] == "cuda":
            sweeps.append(run_sweep(options.packmul, options.device, FITTED[0], *BF16_ROUTES))
            sweeps += [run_sweep(options.packmul, options.device, f, *F16_CASES) for f in FITTED]
        warn_of_slow_cases(sweeps)
        if options.losses:
            print_losses(sweeps)
        else:
            write_table(sweeps, options.root)
    except KeyError as error:
        sys.exit(f"a sweep has no {error}; take it with `packmul bench --route '*' --json`")
    except (OSError, ValueError, lzma.LZMAError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
