"""Suggests what a name that is left over may have meant, in a time that does not grow with the model's square."""

import collections
import difflib
import re
from collections.abc import Mapping, Sequence

_MOST_HINTS = 100
_MOST_CANDIDATES = 40  # for each hint


def left_over(spellings: Mapping[str, str], missing: Sequence[str]) -> list[str]:
    """Describes each name that is left over. The first ones get a missing name that is near their spelling."""
    by_numbers = collections.defaultdict(list)
    for name in missing:
        by_numbers[_numbers(name)].append(name)
    lines = []
    for i, (name, spelling) in enumerate(spellings.items()):
        candidates = (
            (by_numbers.get(_numbers(spelling)) or missing)[:_MOST_CANDIDATES] if i < _MOST_HINTS else []
        )
        near = difflib.get_close_matches(spelling, candidates, n=1, cutoff=0.4)
        lines.append(f"{name!r} is left over" + "".join(f" (is it {other!r}?)" for other in near))
    return lines


def _numbers(name: str) -> tuple[str, ...]:
    """Returns the numbers in a name, since two names of one weight nearly always agree in their layer numbers."""
    return tuple(re.findall(r"\d+", name))
