"""Turns the results of semi.py and llama_8b.py into the tables of docs/performance.md, and its plot."""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
RANGES = [(1, 16), (32, 512), (1024, 8192)]


def dense(row: Row) -> float:
    """The time of the fastest dense form."""
    return min(time for name, time in row["us"].items() if name not in ("ours", "cusparselt"))


def gain(row: Row) -> float:
    return dense(row) / row["us"]["ours"]


def shape(row: Row) -> str:
    return f"{row['k']} x {row['n']}"


def number(time: float) -> str:
    return f"{time:.{1 if time < 100 else 0}f}"


def table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> None:
    for line in header, ["---"] * len(header), *lines:
        print("|", " | ".join(map(str, line)), "|")
    print()


def summary(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def cell(row: Row) -> str:
    sparse_peer = [row["us"]["cusparselt"]] if row["section"] == "product" else []
    return " / ".join(map(number, [row["us"]["ours"], dense(row), *sparse_peer])) + f" (**{gain(row):.2f}x**)"


def print_section(name: str, rows: list[Row]) -> None:
    print(
        f"## {name}: {rows[0]['device']}, jax {rows[0]['jax']}, spread up to {max(r['spread'] for r in rows):.0%}\n"
    )
    if name == "llama":
        header = ["work", *rows[0]["us"], "gain", "bytes"]
        lines = [
            [r["work"], *(f"{t / 1e3:.2f}" for t in r["us"].values()), f"{gain(r):.2f}x", r["bytes"]]
            for r in rows
        ]
        return table(header, lines)
    print(f"Over dense: {summary(list(map(gain, rows)))}\n")
    if name == "product":
        groups = {f"{low} to {high}": [r for r in rows if low <= r["m"] <= high] for low, high in RANGES}
        lines = [
            [
                tokens,
                summary(list(map(gain, group))),
                summary([r["us"]["cusparselt"] / r["us"]["ours"] for r in group]),
            ]
            for tokens, group in groups.items()
            if group
        ]
        table(["tokens", "over dense", "over cuSPARSELt"], lines)
    shapes, cells = list(dict.fromkeys(map(shape, rows))), {(r["m"], shape(r)): cell(r) for r in rows}
    table(
        ["tokens", *shapes],
        ([m, *(cells.get((m, s), "") for s in shapes)] for m in sorted({r["m"] for r in rows})),
    )


def plot(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    for name, group in itertools.groupby(rows, shape):
        cases = list(group)
        tokens = [r["m"] for r in cases]
        (line,) = axes.plot(tokens, list(map(gain, cases)), marker="o", markersize=3, label=name)
        axes.plot(tokens, [dense(r) / r["us"]["cusparselt"] for r in cases], ":", color=line.get_color())
    axes.plot([], [], ":", color="gray", label="cuSPARSELt, searched")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, [f"{m // 1024}k" if m % 1024 == 0 else str(m) for m in tokens])
    axes.set(
        xlabel="tokens",
        ylabel="speed over the fastest dense product",
        title=f"2:4 in bfloat16 on an {rows[0]['device']}",
    )
    figure.legend(loc="outside right center", frameon=False, title="weight, in x out")
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    sections: dict[str, list[Row]] = {}
    for line in itertools.chain.from_iterable(path.read_text().splitlines() for path in args.results):
        row = json.loads(line)
        sections.setdefault(row["section"], []).append(row)
    for name, rows in sections.items():
        print_section(name, rows)
    if args.plot and "product" in sections:
        plot(sections["product"], args.plot)


if __name__ == "__main__":
    main()
