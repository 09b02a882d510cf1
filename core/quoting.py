"""Users' text within one printed line."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable

# With Unicode's line separators, and the marks that would reorder a line as it is shown.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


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
