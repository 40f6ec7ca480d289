"""Measures what int4 costs a language model, with plain rounding and with error feedback, pruned to 2:4 and dense.

    python benchmarks/perplexity_int4.py --text wikitext-2-test.txt

It takes the options of examples/prune_llm.py for the model, the texts and the budget.
"""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
from perplexity import prune_llm, rounded
from timing import record

GROUP_SIZE = 128


def main() -> None:
    parser = prune_llm.arguments()
    parser.description = __doc__
    parser.add_argument("--out", type=Path, help="a JSON-lines file to append to, for report.py")
    args = parser.parse_args()
    job, int4 = prune_llm.Job(args), {"quantize": jnp.int4, "group_size": GROUP_SIZE}

    def compare(name: str, unrounded: Any, source: Any, *pattern: Any) -> None:
        solved, seconds = prune_llm.timed(lambda: job.pruned(*pattern, "admm", source, **int4))
        for method, bits, model in [
            ("none", 16, unrounded),
            ("plain rounding", 4, rounded(unrounded, "int4", GROUP_SIZE)),
            ("error feedback", 4, solved),
        ]:
            figures = [round(value, 2) for value in job.perplexities(model)]
            row = {
                "pattern": name,
                "method": method,
                "bits": bits,
                "seconds": round(seconds) * (model is solved),
            }
            record(args.out, section="perplexity int4", **row, perplexity=figures)

    pruned = job.pruned("2:4", None, "admm")
    compare("2:4", pruned, job.dense, "2:4", None)
    compare("dense", job.dense, job.dense, "unstructured", 0)
    if args.steps:
        recovered = job.recovered(pruned)
        compare("2:4, recovered", recovered, recovered, "2:4", None)


if __name__ == "__main__":
    main()
