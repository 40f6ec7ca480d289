"""Turns the results of the benchmarks into the tables of docs/performance.md, and its plots."""

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
SPARSE_PEERS = {"cusparselt": "cuSPARSELt", "triton": "Triton", "torch_int4": "torch's int4"}
DRAWN = ("2:4 product", "drawn")  # the ends of the names of the sections whose token counts are drawn
RANGES = [(1, 128), (129, 1023), (1024, 8192)]
SMALL = 16_000_000  # weights with fewer entries are summed up apart, since launches take much of their time


def dense(row: Row) -> float:
    """The time of the fastest dense form."""
    return min(time for name, time in row["us"].items() if not name.startswith(("ours", *SPARSE_PEERS)))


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


def cell(row: Row, columns: Sequence[str]) -> str:
    times = row["us"] | {"dense": dense(row)}
    return " / ".join(number(times[name]) for name in columns) + f" (**{gain(row):.2f}x**)"


def print_model(rows: list[Row]) -> None:
    last = "bytes" if "bytes" in rows[0] else "copies"
    lines = [
        [r["work"], *(f"{t / 1e3:.2f}" for t in r["us"].values()), f"{gain(r):.2f}x", r[last]] for r in rows
    ]
    table(["work", *rows[0]["us"], "gain", last], lines)


def print_drawn(rows: list[Row]) -> None:
    """Each shape has token counts of its own, so each gets one line."""
    lines = (
        [name, ", ".join(f"{r['m']}: {number(r['us']['ours'])} ({gain(r):.2f}x)" for r in group)]
        for name, group in itertools.groupby(rows, shape)
    )
    table(["weight", "tokens: our time (gain over dense)"], lines)


def print_sweep(rows: list[Row]) -> None:
    """For each weight, finds the product that takes longest beside one with more tokens."""

    def ratio(pair: tuple[Row, Row]) -> float:
        return pair[0]["us"]["ours"] / pair[1]["us"]["ours"]

    lines = []
    for key, group in itertools.groupby(rows, lambda row: (row["case"], shape(row))):
        if pairs := list(itertools.combinations(sorted(group, key=lambda row: row["m"]), 2)):
            worst = max(pairs, key=ratio)
            times = (f"{row['m']}: {number(row['us']['ours'])}" for row in worst)
            lines.append([*key, *times, f"{ratio(worst):.2f}"])
    table(["format", "weight", "tokens: time", "more tokens: time", "ratio"], lines)


def print_products(rows: list[Row]) -> None:
    peers = [name for name in SPARSE_PEERS if all(name in row["us"] for row in rows)]
    large = [r for r in rows if r["k"] * r["n"] >= SMALL]
    groups = {f"{low} to {high}": [r for r in large if low <= r["m"] <= high] for low, high in RANGES}
    groups["any, on small weights"] = [r for r in rows if r not in large]
    lines = [
        [
            tokens,
            summary(list(map(gain, group))),
            *(summary([r["us"][peer] / r["us"]["ours"] for r in group]) for peer in peers),
        ]
        for tokens, group in groups.items()
        if group
    ]
    table(["tokens", "over dense", *(f"over {SPARSE_PEERS[peer]}" for peer in peers)], lines)

    if rows[0]["section"].endswith(DRAWN):
        return print_drawn(rows)

    columns = [*(name for name in rows[0]["us"] if name.startswith("ours")), "dense", *peers]
    print(" / ".join(SPARSE_PEERS.get(name, name) for name in columns), "and our gain over dense:\n")
    keys = ["case", "m"] if "case" in rows[0] else ["m"]
    cells: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in rows:
        cells.setdefault(tuple(row[key] for key in keys), {})[shape(row)] = cell(row, columns)
    shapes = list(dict.fromkeys(map(shape, rows)))
    table(
        [*keys[:-1], "tokens", *shapes],
        ([*key, *(line.get(s, "") for s in shapes)] for key, line in cells.items()),
    )


def print_operations(rows: list[Row]) -> None:
    labels = [key for key in ("case", "op", "dtype", "m", "MB") if key in rows[0]]
    names = list(dict.fromkeys(name for r in rows for name in r["us"]))
    lines = (
        [*(r[key] for key in labels), *(number(r["us"][name]) if name in r["us"] else "" for name in names)]
        for r in rows
    )
    table([*labels, *names], lines)
    gains: dict[str, list[float]] = {}
    for row in rows if "ours" in names else ():
        for name in row["us"].keys() - {"ours"}:
            work = f"{row['op']}{' by a vector' * (row['m'] == 1)}, over {name}"
            gains.setdefault(work, []).append(row["us"][name] / row["us"]["ours"])
    for work, ratios in sorted(gains.items()):
        print(f"{work}: {summary(ratios)}")
    print()


def print_experts(rows: list[Row]) -> None:
    names = [name for name in rows[0]["us"] if name.startswith("ours")]

    def line(row: Row) -> list[Any]:
        times = row["us"]
        torch = min(time for name, time in times.items() if name.startswith("torch"))
        ours = (f"{number(times[name])} (**{torch / times[name]:.2f}x**)" for name in names)
        lax = number(times["lax"]) if "lax" in times else ""
        return [f"{row['experts']} of {shape(row)}", row["m"] // row["experts"], number(torch), lax, *ours]

    table(["experts", "rows for each", "torch", "`jax.lax`", *names], map(line, rows))


def print_patterns(rows: list[Row]) -> None:
    times = decoding_times(rows)
    lines = ([*key, f"{time / 1e3:.2f}", f"{times['dense', 16] / time:.2f}x"] for key, time in times.items())
    table(["pattern", "bits", "ms a token", "gain"], lines)


def decoding_times(rows: list[Row]) -> dict[tuple[str, int], float]:
    """The fastest form's, by pattern and bits."""
    times: dict[tuple[str, int], float] = {}
    for row in rows:
        key = row["pattern"], row["bits"]
        times[key] = min(row["us"]["ours"], times.get(key, math.inf))
    return times


def print_perplexities(rows: list[Row]) -> None:
    columns = ["pattern", "method", "bits", "perplexity", "seconds"]
    table(columns, ([row[name] for name in columns] for row in rows))


def new_figure(height: float) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "svg.hashsalt": "",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    return plt.subplots(figsize=(8, height), layout="constrained")


def save(figure: Any, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def plot_tradeoff(speeds: list[Row], qualities: list[Row], path: Path) -> None:
    (figure, axes), times = new_figure(4.5), decoding_times(speeds)
    for bits, dtype, color in (16, "bfloat16", "C0"), (8, "int8", "C1"):
        for method, label, style in [
            ("none", "dense", {"marker": "*", "markersize": 11}),
            ("admm", "pruned by ADMM", {"marker": "o", "fillstyle": "none"}),
            ("recover", "then recovered", {"marker": "o"}),
        ]:
            rows = [row for row in qualities if (row["bits"], row["method"]) == (bits, method)]
            points = [(times["dense", 16] / times[r["pattern"], bits], r["perplexity"][0]) for r in rows]
            axes.plot(
                *zip(*points, strict=True), linestyle="", color=color, label=f"{dtype}, {label}", **style
            )
            for row, point in zip(rows, points, strict=True):
                side = 1 if method == "admm" else -1
                offset = (0, 9 * side - 3) if bits == 16 else (-4 * side * (len(row["pattern"]) + 0.5), -3)
                axes.annotate(row["pattern"], point, offset, textcoords="offset points", ha="center", size=8)
    axes.margins(x=0.07, y=0.1)
    axes.set(
        xlabel="decoding speed over dense bfloat16, at Llama-8B's shapes",
        ylabel="perplexity of SmolLM2-135M\non WikiText (lower is better)",
        title=f"Quality against speed on an {speeds[0]['device']}",
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)


def plot(rows: list[Row], path: Path) -> None:
    figure, axes = new_figure(3.8)
    large, small = ([r for r in rows if (r["k"] * r["n"] < SMALL) == flag] for flag in (False, True))
    theirs = [dense(r) / r["us"]["cusparselt"] for r in large]
    axes.plot([r["m"] for r in large], list(map(gain, large)), "o", markersize=4, label="jaxsparse")
    axes.plot([r["m"] for r in large], theirs, "x", markersize=4, color="gray", label="cuSPARSELt, searched")
    label = "jaxsparse, on weights\nunder 16 million entries"
    axes.plot(
        [r["m"] for r in small], list(map(gain, small)), "o", markersize=4, fillstyle="none", label=label
    )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    ticks = [2**power for power in range(14)]
    axes.set_xticks(ticks, [f"{m // 1024}k" if m % 1024 == 0 else str(m) for m in ticks])
    axes.set(
        xlabel="tokens",
        ylabel="speed over the fastest dense product",
        title=f"2:4 in bfloat16 on an {rows[0]['device']}, {len(set(map(shape, rows)))} weight shapes",
    )
    figure.legend(loc="outside right center", frameon=False)
    save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--tradeoff", type=Path, help="a plot that needs patterns.py and perplexity.py")
    args = parser.parse_args()
    sections: dict[str, list[Row]] = {}
    for line in itertools.chain.from_iterable(path.read_text().splitlines() for path in args.results):
        row = json.loads(line)
        sections.setdefault(row["section"], []).append(row)
    for name, rows in sections.items():
        spread = f", spread up to {max(row['spread'] for row in rows):.0%}" if "spread" in rows[0] else ""
        print(f"## {name}: {rows[0]['device']}, jax {rows[0]['jax']}{spread}\n")
        printers = {
            "llama": print_model,
            "experts": print_experts,
            "patterns": print_patterns,
            "perplexity": print_perplexities,
            "sweep": print_sweep,
            "csr": print_operations,
            "run-time": print_operations,
            "attention": print_operations,
        }
        printers.get(name.split()[0], print_products)(rows)
    if args.plot and "2:4 product" in sections:
        plot(sections["2:4 product"], args.plot)
    if args.tradeoff:
        plot_tradeoff(sections["patterns"], sections["perplexity"], args.tradeoff)


if __name__ == "__main__":
    main()
