"""Weight shapes of published models, and token counts that are drawn from a seed."""

import numpy as np

# (inputs, outputs) of the linear layers of these models.
SHAPES = {
    "GPT-2, attention": (768, 2304),
    "BERT base, down": (3072, 768),
    "Qwen2.5 0.5B, up": (896, 4864),
    "GPT-2 XL, up": (1600, 6400),
    "Llama 3.2 1B, attention": (2048, 2048),
    "Gemma 2 2B, up": (2304, 9216),
    "gpt-oss, expert up": (2880, 5760),
    "Phi-3 mini, down": (8192, 3072),
    "Qwen2.5 7B, up": (3584, 18944),
    "Qwen2.5 7B, down": (18944, 3584),
    "Llama 3 8B, attention": (4096, 4096),
    "Llama 2 7B, up": (4096, 11008),
    "Llama 3 8B, up": (4096, 14336),
    "Llama 3 8B, down": (14336, 4096),
    "Llama 2 13B, up": (5120, 13824),
    "Llama 3 70B, attention": (8192, 8192),
}
MOST_TOKENS = 8192


def token_counts(seed: int, shape: tuple[int, int], count: int, fewest: int = 1) -> list[int]:
    """Draws log-uniformly from `fewest` to 8192, with one draw from each of `count` equal parts of that range."""
    places = (np.arange(count) + np.random.default_rng([seed, *shape]).random(count)) / count
    return sorted({round(fewest * (MOST_TOKENS / fewest) ** place) for place in places})


def published(least_entries: int = 0) -> list[str]:
    """Names the shapes as the benchmarks' command lines do."""
    return [f"{k}x{n}" for k, n in SHAPES.values() if k * n >= least_entries]
