"""Times attention on a GPU beside cuDNN and FlexAttention's Triton backend, after checking every answer.

python benchmarks/attention.py peers scoring decoding drawn lengths    all but the last need torch with CUDA
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch

import jax
import jax.numpy as jnp
import numpy as np
from draws import MOST_TOKENS, token_counts
from timing import JitLoop, check, command_line, measure, record

import jaxsparse
from jaxsparse import AttentionMask
from jaxsparse._src.attention.tiles import TILE

BATCH, HEADS, DEPTH = 2, 16, 128
REACH, GLOBAL = 256, 64
SCORED = [*((name, depth) for name in ("soft cap", "ALiBi", "sinks") for depth in (64, 128)), ("window", 256)]
DECODED = [(1, 32768, 1), (16, 8192, 1), (5, 11003, 1), (5, 11003, 16)]  # batch, keys, queries


class Case(NamedTuple):
    name: str
    mask: AttentionMask
    rule: Callable[..., Any] | None = None  # FlexAttention's mask_mod, for partial tiles
    cudnn: bool = False


def operands(tokens: int, batch: int = BATCH, heads: int = HEADS, depth: int = DEPTH) -> list[jax.Array]:
    """q, k, v and a cotangent."""
    return [
        jax.random.normal(jax.random.key(i), (batch, tokens, heads, depth), jnp.bfloat16) for i in range(4)
    ]


def forward(x: list[jax.Array], mask: AttentionMask, **options: Any) -> list[jax.Array]:
    return [jaxsparse.attention(*x[:3], mask, **options)]


def with_backward(x: list[jax.Array], mask: AttentionMask, **options: Any) -> list[jax.Array]:
    result, pull = jax.vjp(lambda *qkv: jaxsparse.attention(*qkv, mask, **options), *x[:3])
    return [result, *pull(x[3])]


WORKS = {"forward": forward, "with backward": with_backward}


def window(tokens: int, n: int = GLOBAL) -> AttentionMask:
    shape = tokens, tokens
    return AttentionMask.window(shape, REACH, REACH) | AttentionMask.global_tokens(shape, n)


def document_ids(tokens: int, count: int) -> jax.Array:
    """Each boundary is up to a fifth of a document away from an even split."""
    ends = (np.arange(1, count) + np.random.default_rng(count).uniform(-0.2, 0.2, (BATCH, count - 1))) / count
    return jnp.asarray([np.searchsorted(tokens * row, np.arange(tokens)) for row in ends], jnp.int32)


def cases() -> Iterator[Case]:
    from torch_peers import tensor

    def near(item: Any, head: Any, query: Any, key: Any) -> Any:
        return ((query - key).abs() <= REACH) | (query < GLOBAL) | (key < GLOBAL)

    def same(ids: Any) -> Callable[..., Any]:
        return lambda item, head, query, key: ids[item, query] == ids[item, key]

    yield Case("window and global", window(8192), near, cudnn=True)
    yield Case(
        "causal", AttentionMask.causal((8192, 8192)), lambda item, head, query, key: key <= query, True
    )
    for tokens in 8192, 32768:
        for count in 10, 4, 2:
            ids = document_ids(tokens, count)
            yield Case(f"{count} documents", AttentionMask.documents(ids), same(tensor(ids)))
        for density in 0.1, 0.25, 0.5:
            kept = jax.random.bernoulli(jax.random.key(0), density, (tokens // 128,) * 2)
            mask = AttentionMask.from_function(
                lambda q, k, kept=kept: kept[q // 128, k // 128], (tokens, tokens)
            )
            yield Case(f"{density:.0%} of tiles", mask)


def beside_peers() -> Iterator[dict[str, Any]]:
    from torch_attention import cudnn, flex

    for case in cases():
        tokens = case.mask.shape[-1]
        x = operands(tokens)
        for work, fn in WORKS.items():
            rounds, backward = (4 if tokens < 10_000 and fn is forward else 1), fn is with_backward
            programs: dict[str, Any] = {"ours": JitLoop(fn, x, [case.mask], rounds)}
            programs["flex"] = flex(x, case.mask, case.rule, backward, rounds)
            if case.cudnn:
                programs["cudnn"] = cudnn(x, None if case.name == "causal" else case.mask, backward, rounds)
                programs["portable"] = JitLoop(
                    functools.partial(fn, backend="portable"), x, [case.mask], rounds
                )
            times = measure(programs, 7 if tokens < 10_000 else 3, rest=0.02)
            for name in programs.keys() - {"flex"}:
                for result, answer in zip(programs[name].result(), programs["flex"].result(), strict=True):
                    check(f"{name} on {case.name}", result, answer, 1e-2)
            yield {"case": case.name, "op": work, "m": tokens, **times}


def scored(name: str, depth: int, tokens: int = 8192) -> Iterator[dict[str, Any]]:
    """A causal mask with one change to the scores, or a causal window of 1024 with none."""
    from torch_attention import flex

    reach = 1024 if name == "window" else tokens
    x, mask = operands(tokens, depth=depth), AttentionMask.window((tokens, tokens), reach, 0)
    options: dict[str, Any] = {
        "soft cap": {"logits_soft_cap": 50.0},
        "ALiBi": {"alibi_slopes": 2 ** (-8 * jnp.arange(1, HEADS + 1) / HEADS)},
        "sinks": {"sinks": jnp.linspace(0.0, 6.0, HEADS)},
    }.get(name, {})

    def rule(item: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (query - key <= reach) if reach < tokens else key <= query

    for work, fn in WORKS.items():
        rounds = 4 if fn is forward else 1
        programs = {
            "ours": JitLoop(functools.partial(fn, **options), x, [mask], rounds),
            "flex": flex(x, mask, rule, fn is with_backward, rounds, **options),
        }
        times = measure(programs, rest=0.02)
        for result, answer in zip(programs["ours"].result(), programs["flex"].result(), strict=True):
            check(f"{name} on heads of {depth}", result, answer, 1e-2)
        yield {"case": f"{name}, heads of {depth}", "op": work, "m": tokens, **times}


def decoding() -> Iterator[dict[str, Any]]:
    """The last queries of a sequence, with 32 heads that share 8 of 128. cuDNN always reads all keys."""
    from torch_attention import cudnn_decoding

    def step(x: list[Any], cache: list[jax.Array], backend: str | None = None) -> jax.Array:
        return jaxsparse.attention(x[0], *cache, x[1], query_offset=x[2], backend=backend)

    for batch, keys, queries in DECODED:
        shape, q = (keys, keys), operands(queries, batch, 32)[0]
        masks = {"ours": AttentionMask.causal(shape)}
        masks["ours, window"] = (
            AttentionMask.window(shape, 1024, 0) | AttentionMask.global_tokens(shape, GLOBAL) & masks["ours"]
        )
        # The windows of all caches together overflow L2.
        first = operands(keys, batch, 8)[1:3]
        caches = [[jnp.roll(array, i, 2) for array in first] for i in range(max(4, 24 // batch))]
        given = {name: [q, mask, jnp.int32(keys - queries)] for name, mask in masks.items()}
        programs: dict[str, Any] = {name: JitLoop(step, x, caches, 4) for name, x in given.items()}
        programs["cudnn"] = cudnn_decoding(q, caches, 4)
        times = measure(programs)
        for name, x in given.items():
            check(
                f"{name} at {keys}",
                programs[name].result(),
                jax.jit(step, static_argnums=2)(x, first, "xla"),
                1e-2,
            )
        if queries == 1:
            check(
                f"cudnn at {keys}", programs["cudnn"].result().swapaxes(1, 2), programs["ours"].result(), 1e-2
            )
        yield {"case": f"batch of {batch}, {queries} to decode", "op": "decoding", "m": keys, **times}


def drawn(seed: int) -> Iterator[dict[str, Any]]:
    """Times causal attention at drawn lengths, beside cuDNN and beside the same tokens padded to whole tiles."""
    from torch_attention import cudnn

    for tokens in token_counts(seed, (HEADS, DEPTH), 10, fewest=64):
        padded = tokens + -tokens % TILE
        x = operands(tokens, batch=BATCH * MOST_TOKENS // padded)
        whole = [jnp.pad(array, ((0, 0), (0, padded - tokens), (0, 0), (0, 0))) for array in x]
        for work, fn in WORKS.items():
            rounds = max(4, (40 if fn is forward else 10) // (1 + tokens // 1024))  # a few milliseconds
            programs = {
                "ours": JitLoop(fn, x, [AttentionMask.causal((tokens, tokens))], rounds),
                "ours, padded": JitLoop(fn, whole, [AttentionMask.causal((padded, padded))], rounds),
                "cudnn": cudnn(x, None, fn is with_backward, rounds),
            }
            times = measure(programs, rest=0.02)
            for name in "ours", "ours, padded":
                for result, answer in zip(programs[name].result(), programs["cudnn"].result(), strict=True):
                    check(f"{name} at {tokens}", result[:, :tokens], answer, 1e-2)
            yield {"case": f"batch of {len(x[0])}", "op": work, "m": tokens, **times}


def by_length() -> Iterator[dict[str, Any]]:
    """A fixed window on more and more tokens; then one long head, whose global tokens make one row of 1024 tiles."""
    sizes = [("window", tokens, 0, BATCH, HEADS) for tokens in (8192, 20480, 40960, 81920)]
    sizes += [("one head, window", 131072, 0, 1, 1), ("one head, window and global", 131072, GLOBAL, 1, 1)]
    for name, tokens, n, batch, heads in sizes:
        x, mask = operands(tokens, batch, heads), window(tokens, n)
        rounds = max(2, 2**21 // (tokens * batch * heads))  # a short launch is mostly noise
        programs = {work: JitLoop(fn, x, [mask], rounds) for work, fn in WORKS.items()}
        times = measure(programs, rest=0.02)
        for result, answer in zip(
            programs["with backward"].result(), with_backward(x, mask, backend="xla"), strict=True
        ):
            check(f"{name} at {tokens}", result, answer, 1e-2)
        used = jax.jit(with_backward).lower(x, mask).compile().memory_analysis()
        total = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
        yield {"case": name, "m": tokens, "MB": round(total / 1e6), **times}


def main() -> None:
    sections = {
        "peers": beside_peers,
        "scoring": lambda: (row for case in SCORED for row in scored(*case)),
        "decoding": decoding,
        "drawn": lambda: drawn(args.seed),
        "lengths": by_length,
    }
    parser = command_line(__doc__, sections)
    parser.add_argument("--seed", type=int, default=2, help="of the lengths that are drawn")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cuda")
    for name in args.sections:
        for row in sections[name]():
            record(args.out, section=f"attention {name}", **row)


if __name__ == "__main__":
    main()
