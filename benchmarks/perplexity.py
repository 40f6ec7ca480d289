"""Measures the perplexities of a language model with each pattern, by the recipe of examples/prune_llm.py.

    python benchmarks/perplexity.py --text wikitext-2-test.txt

It takes that example's options for the model, the texts and the budget. Times include compiling what is new.
"""

import functools
import sys
from pathlib import Path
from typing import Any

from timing import record

import jaxsparse

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import prune_llm

PATTERNS = ["2:4", "50%", "40%", "30%", "60%", "8:16"]


def rounded(model: Any, dtype: str, group_size: int | None = None) -> Any:
    """Takes each weight of the blocks to its nearest code, and prunes nothing."""
    options = {"quantize": dtype, "group_size": group_size, "where": prune_llm.in_a_block}
    return jaxsparse.prune_model(model, "unstructured", 0, **options)


def main() -> None:
    parser = prune_llm.arguments()
    parser.description = __doc__
    parser.add_argument(
        "--patterns", nargs="+", default=PATTERNS, help="N:M, or a percentage of zeros anywhere"
    )
    parser.add_argument("--recover", nargs="*", default=PATTERNS[:3], help="those of them to recover")
    parser.add_argument(
        "--sparsegpt", nargs="*", default=PATTERNS[:2], help="those to prune by SparseGPT too"
    )
    parser.add_argument("--out", type=Path, help="a JSON-lines file to append to, for report.py")
    args = parser.parse_args()
    job = prune_llm.Job(args)

    def measure(pattern: str, method: str, model: Any, seconds: float) -> None:
        for bits, each in (16, model), (8, rounded(model, "int8")):
            figures = {
                "perplexity": [round(value, 2) for value in job.perplexities(each)],
                "seconds": round(seconds),
            }
            record(args.out, section="perplexity", pattern=pattern, method=method, bits=bits, **figures)

    measure("dense", "none", job.dense, 0)
    print(f"Sampling took {prune_llm.timed(lambda: job.written)[1]:.0f} s", flush=True)
    for name in args.patterns:
        pattern = ("unstructured", float(name[:-1]) / 100) if name.endswith("%") else (name, None)
        pruned, seconds = prune_llm.timed(functools.partial(job.pruned, *pattern, "admm"))
        measure(name, "admm", pruned, seconds)
        if name in args.recover:
            measure(name, "recover", *prune_llm.timed(functools.partial(job.recovered, pruned)))
        if name in args.sparsegpt:
            measure(name, "sparsegpt", *prune_llm.timed(functools.partial(job.pruned, *pattern, "sparsegpt")))


if __name__ == "__main__":
    main()
