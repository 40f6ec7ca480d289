"""Fits the cost model by which 2:4 products choose a Hopper plan, and tests it on cases that it has not seen.

python benchmarks/fit_plans.py cases | build/cuda/time_plans > times.csv
python benchmarks/fit_plans.py fit times.csv --header ffi/semi/cost_weights.h

Every fourth weight shape is held out of the fit. Each shape has its own token counts, so those are held out too.
"""

import argparse
import collections
import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
from draws import SHAPES, token_counts

CLASSES, SUMS, TERMS = 6, 4, 8  # as in ffi/semi/cost_model.h
DTYPES = ["bf16 bf16", "bf16 i8", "i8 i8"]  # of x and the values
# The benchmarks' shapes and others, so that the fit does not lean on the former.
FIT_SHAPES = [
    *SHAPES.values(),
    (1024, 1024),
    (1536, 8960),
    (2560, 10240),
    (4096, 1024),
    (5632, 2048),
    (7168, 2048),
    (11008, 4096),
    (6144, 16384),
]
HELD_OUT = FIT_SHAPES[1::4]


class Case(NamedTuple):
    """One product, with an entry in each array for each of its plans."""

    name: str
    classes: np.ndarray
    terms: np.ndarray
    times: np.ndarray

    @property
    def is_held_out(self) -> bool:
        return tuple(map(int, self.name.split()[4:6])) in HELD_OUT


def print_cases(seed: int) -> None:
    """The middle range has the most plans that are nearly tied, so it gets the most cases."""
    for i, dtypes in enumerate(DTYPES):
        for k, n in FIT_SHAPES:
            drawn = token_counts(seed + i, (k, n), 8 if i else 16)
            for m in [m for m in drawn if m > 32] + [m for m in drawn if m <= 32][1::2]:
                print("semi", dtypes, m, k, n)


def read(paths: Sequence[Path]) -> list[Case]:
    plans = collections.defaultdict(list)
    for path in paths:
        for row in csv.reader(path.read_text().splitlines()):
            if row[-1] == "wrong":
                raise SystemExit(f"a plan gave a wrong answer: {','.join(row)}")
            if len(row) == 11:
                plans[row[0]].append([float(row[9]), *map(float, row[10].split())])
    tables = {name: np.array(rows) for name, rows in plans.items()}
    return [
        Case(name, t[:, 1].astype(int), t[:, 2:].reshape(-1, SUMS, TERMS), t[:, 0])
        for name, t in tables.items()
    ]


def estimate(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = (terms * weights).sum(-1)
    return (sums[:, :-1] ** 4).sum(-1) ** 0.25 + sums[:, -1]


def fit_class(cases: Sequence[Case], number: int) -> np.ndarray:
    """Minimises the error in log time. The plans that are near the best of their product count the most."""
    own = np.concatenate([case.classes for case in cases]) == number
    terms, times = (
        np.concatenate([getattr(case, name) for case in cases])[own] for name in ("terms", "times")
    )
    importance = np.concatenate([(case.times.min() / case.times) ** 3 for case in cases])[own]
    shares = (terms / times[:, None, None]).mean(0)
    units = np.divide(1, shares, out=np.zeros_like(shares), where=shares > 0)

    def errors(scaled: np.ndarray) -> np.ndarray:
        return importance * np.log(estimate(terms, scaled.reshape(SUMS, TERMS) * units) / times)

    starts = np.random.default_rng(0).uniform(0.02, 0.2, (3, SUMS * TERMS))
    fits = (
        scipy.optimize.least_squares(
            errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.05, max_nfev=60
        )
        for start in starts
    )
    return min(fits, key=lambda fit: fit.cost).x.round(5).reshape(SUMS, TERMS) * units


def report(title: str, cases: Sequence[Case], weights: np.ndarray) -> None:
    for dtypes in DTYPES:
        losses = {
            case.name: case.times[estimate(case.terms, weights[case.classes]).argmin()] / case.times.min() - 1
            for case in cases
            if case.name.startswith(f"semi {dtypes} ")
        }
        worst = max(losses, key=losses.__getitem__)
        print(
            f"{title}, {dtypes}, {len(losses)} cases: the chosen plan is {np.mean([*losses.values()]):.1%} behind "
            f"the best on average, and {losses[worst]:.1%} at worst ({worst})"
        )


def write_header(path: Path, weights: np.ndarray) -> None:
    def braced(array: np.ndarray) -> str:
        return f"{{{', '.join(map('{:.3g}'.format, array))}}}"

    classes = "".join("    {" + ",\n     ".join(map(braced, sums)) + "},\n" for sums in weights)
    path.write_text(
        "// The weights of cost_model.h, by class, sum and term. benchmarks/fit_plans.py writes this file.\n"
        "#pragma once\n\nnamespace jaxsparse::semi {\n\n// clang-format off\n"
        f"constexpr double kCostWeights[{CLASSES}][{SUMS}][{TERMS}] = {{\n{classes}}};\n"
        "// clang-format on\n\n}  // namespace jaxsparse::semi\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cases", help="print the input of time_plans").add_argument(
        "--seed", type=int, default=100
    )
    fit = commands.add_parser("fit", help="fit the weights to the output of time_plans")
    fit.add_argument("times", type=Path, nargs="+")
    fit.add_argument("--header", type=Path, help="where to write the weights")
    args = parser.parse_args()
    if args.command == "cases":
        return print_cases(args.seed)
    cases = read(args.times)
    fitted = [case for case in cases if not case.is_held_out]
    weights = np.stack([fit_class(fitted, number) for number in range(CLASSES)])
    report("fitted", fitted, weights)
    report("held out", [case for case in cases if case.is_held_out], weights)
    if args.header:
        write_header(args.header, weights)


if __name__ == "__main__":
    main()
