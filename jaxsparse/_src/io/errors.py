"""Names the file and the key in the errors of whatever decodes a tensor."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def blaming(origin: Any, name: str) -> Iterator[None]:
    """Names the file and the key in any error of a decoder. The fields of a damaged file may hold anything."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{origin}: {name!r}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(f"{origin}: {name!r} is damaged, or in an unknown layout: {error!r}") from error
