"""Text to token ids and back, with the tokenizers package before and after its version 1.0."""

from collections.abc import Callable
from pathlib import Path


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        import tokenizers

        self._stream = tokenizers.decoders.DecodeStream
        loaded = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        self._compiled = hasattr(loaded, "compile")  # from 1.0 on, only a compiled tokenizer encodes
        self._tokenizer = loaded.compile() if self._compiled else loaded

    def encode(self, text: str, add_special_tokens: bool = False, as_plain_text: bool = False) -> list[int]:
        """The ids of all of `text`. With `as_plain_text`, what looks like a special token is not taken for one."""
        options = {"encode_special_tokens": as_plain_text, "padding": None, "truncation": None}
        if not self._compiled:
            self._tokenizer.no_padding()
            self._tokenizer.no_truncation()
            self._tokenizer.encode_special_tokens, options = as_plain_text, {}
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **options).ids

    def decoder(self) -> Callable[[int], str]:
        """A function from each next id to the text that it completes."""
        if self._compiled:
            stream = self._stream(self._tokenizer, skip_special_tokens=True)
            return lambda token: stream.step(token) or ""
        stream = self._stream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""
