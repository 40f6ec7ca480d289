"""Guards the process-wide state that a call into torch touches, so that threads may make such calls."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_LOCK = threading.RLock()
_FILTER: Any = ("ignore", None, Warning, re.compile(r"torch(\.|$)|jaxsparse\..*\.to_torch$"), 0)


@contextlib.contextmanager
def alone_and_quiet() -> Iterator[None]:
    """Lets one thread in at a time, and hides torch's warnings, such as that its sparse layouts are in beta.

    It adds one narrow filter and takes that out again. `warnings.catch_warnings` would restore all filters, and so
    undo or repeat what other threads did to them meanwhile.
    """
    with _LOCK:
        filters: Any = warnings.filters
        filters.insert(0, _FILTER)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # the filters were reset
                filters.remove(_FILTER)
