"""Users' text within one printed line."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shell_line(words: Iterable[str]) -> str:
    """A command that can be pasted. What a terminal cannot show is written as in $'a\\x0ab'."""
    return " ".join(map(shell_word, words))


def shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'!" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{''.join(spelled)}'"
