"""The text that the language examples learn from."""

import json
from pathlib import Path

MOST_TEXT_BYTES = 64 << 20


def read_text(path: Path | None) -> str:
    """Of a file, or else the language reference that comes with Python."""
    if path is None:
        from pydoc_data.topics import topics

        # Topics overlap, and a paragraph that came twice could be both trained on and held out.
        return "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    with path.open("rb") as file:
        data = file.read(MOST_TEXT_BYTES + 1)
    if len(data) > MOST_TEXT_BYTES:
        raise ValueError(f"{path} is over {MOST_TEXT_BYTES >> 20} MiB. A few megabytes are plenty.")
    try:
        return "\n".join(data.decode(json.detect_encoding(data)).splitlines())
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from None
