"""Fits the cost models by which products choose a Hopper plan, and tests them on cases that they have not seen.

python benchmarks/fit_plans.py cases | build/cuda/time_plans > times.csv
python benchmarks/fit_plans.py fit times.csv --into ffi
python benchmarks/fit_plans.py test times.csv    judges the plans that time_plans was built to choose

Every fourth weight shape is held out of the fit. Each shape has its own token counts, so those are held out too.
"""

import argparse
import collections
import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
from draws import SHAPES, token_counts

SUMS, TERMS = 4, 12  # as in ffi/gemm/cost_model.h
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
    # Projections that share an input, joined.
    (3072, 16384),
    (3584, 37888),
    (4096, 22016),
    (5120, 7168),
    (4096, 12288),
    (5120, 27648),
]
HELD_OUT = FIT_SHAPES[1::4]


class Case(NamedTuple):
    """One product, with an entry in each array for each of its plans."""

    name: str
    classes: np.ndarray
    terms: np.ndarray
    times: np.ndarray
    chosen: np.ndarray

    @property
    def format(self) -> str:
        return self.name.split()[0].removesuffix("_t")

    @property
    def is_held_out(self) -> bool:
        return tuple(map(int, self.name.split()[4:6])) in HELD_OUT


def print_cases(seed: int) -> None:
    """The middle range has the most plans that are nearly tied, so it gets the most cases."""
    for i, dtypes in enumerate([*DTYPES, "bf16 i4"]):
        for k, n in FIT_SHAPES:
            drawn = token_counts(seed + i, (k, n), 16 if i % 3 == 0 else 8)
            for m in [m for m in drawn if m > 32] + [m for m in drawn if m <= 32][1::2]:
                print("semi", dtypes, m, k, n, *[128] * dtypes.endswith("i4"))
    for k, n in FIT_SHAPES:
        random = np.random.default_rng([seed, k, n])
        for m in token_counts(seed, (k, n), 16, fewest=16):
            dtypes = random.choice(DTYPES, p=[0.7, 0.15, 0.15])
            side, density = random.choice([32, 64, 64, 128]), random.choice([0.05, 0.1, 0.2, 0.5])
            print("block", dtypes, m, k, n, side, density)
    for k, n in FIT_SHAPES:
        random = np.random.default_rng([seed, n, k])
        for m in [m for m in token_counts(seed, (k, n), 13) if m <= 1024]:
            dtypes = random.choice([*DTYPES[:2], "f32 f32"], p=[0.7, 0.1, 0.2] if m <= 16 else [0.9, 0.1, 0])
            print("bitmap", dtypes, m, k, n, 0, random.choice([0.7, 0.5, 0.5, 0.5, 0.2]))
        for density in 0.7, 0.5, 0.3:  # one token is what bitmaps are mostly for
            print("bitmap bf16 bf16 1", k, n, 0, density)


def read(paths: Sequence[Path]) -> list[Case]:
    """Reads the lines of Hopper's plans, which end with a mark if chosen, a time, a class and the terms."""
    plans = collections.defaultdict(list)
    for path in paths:
        for row in csv.reader(path.read_text().splitlines()):
            if row[-1] == "wrong":
                raise SystemExit(f"a plan gave a wrong answer: {','.join(row)}")
            if len(terms := row[-1].split()) == SUMS * TERMS:
                plans[row[0]].append([row[-4] == "chosen", *map(float, [*row[-3:-1], *terms])])
    if not plans:
        raise SystemExit("these files hold no times of Hopper's plans")
    tables = {name: np.array(rows) for name, rows in plans.items()}
    return [
        Case(name, t[:, 2].astype(int), t[:, 3:].reshape(-1, SUMS, TERMS), t[:, 1], t[:, 0] == 1)
        for name, t in tables.items()
    ]


def estimate(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    sums = (terms * weights).sum(-1)
    return (sums[:, :-1] ** 4).sum(-1) ** 0.25 + sums[:, -1]


def fit_class(cases: Sequence[Case], number: int) -> np.ndarray:
    """Minimises the squared error in log time. The plans that are near the best of their product count the most.

    A plan whose time is underestimated gets chosen, so such an error counts double.
    """
    own = np.concatenate([case.classes for case in cases]) == number
    if not own.any():
        raise SystemExit(f"no plan of cost class {number} was timed outside the shapes that are held out")
    terms, times = (
        np.concatenate([getattr(case, name) for case in cases])[own] for name in ("terms", "times")
    )
    importance = np.concatenate([(case.times.min() / case.times) ** 3 for case in cases])[own]
    shares = (terms / times[:, None, None]).mean(0)
    units = np.divide(1, shares, out=np.zeros_like(shares), where=shares > 0)

    def logs(scaled: np.ndarray) -> np.ndarray:
        return np.log(estimate(terms, scaled.reshape(SUMS, TERMS) * units) / times)

    def weights(scaled: np.ndarray) -> np.ndarray:
        return importance * np.where(logs(scaled) < 0, 2, 1)

    def errors(scaled: np.ndarray) -> np.ndarray:
        return weights(scaled) * logs(scaled)

    def slopes(scaled: np.ndarray) -> np.ndarray:
        sums = (terms * (scaled.reshape(SUMS, TERMS) * units)).sum(-1)
        loop = (sums[:, :-1] ** 4).sum(-1, keepdims=True) ** 0.25
        by_sum = np.hstack([(sums[:, :-1] / loop) ** 3, np.ones_like(loop)]) / (loop + sums[:, -1:])
        return (weights(scaled)[:, None, None] * by_sum[..., None] * terms * units).reshape(len(terms), -1)

    starts = np.random.default_rng(0).uniform(0.02, 0.2, (3, SUMS * TERMS))
    fits = (
        scipy.optimize.least_squares(errors, start, slopes, bounds=(0, np.inf), max_nfev=60)
        for start in starts
    )
    return min(fits, key=lambda fit: fit.cost).x.round(5).reshape(SUMS, TERMS) * units


def report(cases: Sequence[Case], choose: Callable[[Case], int]) -> None:
    losses = collections.defaultdict(dict)
    for case in cases:
        title = f"{'held out' if case.is_held_out else 'fitted'}, {case.format}"
        title += f" {' '.join(case.name.split()[1:3])}" * (case.format == "semi")
        losses[title][case.name] = case.times[choose(case)] / case.times.min() - 1
    for title, loss in sorted(losses.items()):
        worst = max(loss, key=loss.__getitem__)
        print(
            f"{title}, {len(loss)} cases: the chosen plan is {np.mean([*loss.values()]):.1%} behind "
            f"the best on average, and {loss[worst]:.1%} at worst ({worst})"
        )


def write_header(path: Path, weights: np.ndarray) -> None:
    def braced(array: np.ndarray) -> str:
        return f"{{{', '.join(map('{:.3g}'.format, array))}}}"

    classes = "".join("    {" + ",\n     ".join(map(braced, sums)) + "},\n" for sums in weights)
    path.write_text(
        "// The weights of cost_model.h, by class, sum and term. benchmarks/fit_plans.py writes this file.\n"
        f"#pragma once\n\nnamespace jaxsparse::{path.parent.name} {{\n\n// clang-format off\n"
        f"constexpr double kCostWeights[{len(weights)}][{SUMS}][{TERMS}] = {{\n{classes}}};\n"
        f"// clang-format on\n\n}}  // namespace jaxsparse::{path.parent.name}\n"
    )


def fit_format(cases: Sequence[Case], folder: Path | None) -> None:
    fitted = [case for case in cases if not case.is_held_out]
    classes = 1 + max(case.classes.max() for case in cases)
    weights = np.stack([fit_class(fitted, number) for number in range(classes)])
    report(cases, lambda case: estimate(case.terms, weights[case.classes]).argmin())
    if folder:
        write_header(folder / cases[0].format / "cost_weights.h", weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cases", help="print the input of time_plans").add_argument(
        "--seed", type=int, default=100
    )
    fit = commands.add_parser("fit", help="fit the weights to the output of time_plans")
    fit.add_argument("times", type=Path, nargs="+")
    fit.add_argument("--into", type=Path, help="the folder whose FORMAT/cost_weights.h to write")
    commands.add_parser("test", help="compare the chosen plans with the best").add_argument(
        "times", type=Path, nargs="+"
    )
    args = parser.parse_args()
    if args.command == "cases":
        return print_cases(args.seed)
    cases = read(args.times)
    if args.command == "test":
        # A run that was cut short may not have reached its last product's chosen plan.
        return report([case for case in cases if case.chosen.any()], lambda case: case.chosen.argmax())
    for name in sorted({case.format for case in cases}):
        fit_format([case for case in cases if case.format == name], args.into)


if __name__ == "__main__":
    main()
