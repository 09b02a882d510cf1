"""The keys that a saved report may have, and the line of one that it may not."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opforge.core.errors import BadInput
from opforge.core.json_keys import repeated_key, require_known

from .figures import Measurement, Row, Summary
from .library import OURS
from .limits import Limits
from .report import FIGURES
from .work import Work
from .worker import PEERS

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*:)?')


@dataclass(frozen=True)
class _Form:
    """Of an object, or of each object in a list. One with no keys maps names to `each`."""

    title: str = ""
    keys: tuple[str, ...] = ()
    inner: dict[str, _Form] = field(default_factory=dict)
    each: _Form | None = None


class _Object(list[tuple[str, Any]]):
    """Keeps repeated keys."""


def _form_of(title: str, kind: type, **inner: _Form) -> _Form:
    keys = dict.fromkeys([*(each.name for each in fields(kind)), *inner])
    return _Form(title, tuple(keys), inner)


_SECONDS = _Form("a row's seconds")
_ROW = _form_of(
    "a row",
    Row,
    work=_form_of("a row's work", Work),
    seconds=_SECONDS,
    figures=_Form(each=_Form("a row's figures", FIGURES)),
)
_MEASUREMENT = _form_of(
    "a measurement",
    Measurement,
    limits=_form_of("the limits", Limits),
    rows=_ROW,
    summaries=_Form(each=_form_of("a summary", Summary)),
)
_REPORT = _Form(
    "the report",
    ("format", "version", "cpu", "limited_to_avx2", "measurements"),
    {"measurements": _MEASUREMENT},
)


def vet_keys(path: Path, text: str) -> None:
    """`text` is known to be JSON."""
    # `json` gives no positions, but the walk meets the keys in the order of the text.
    places = (match.start() for match in _STRING.finditer(text) if match[1])
    keys = _keys_in(json.loads(text, object_pairs_hook=_Object), _REPORT)
    for place, (key, form, is_repeated) in zip(places, keys, strict=True):
        try:
            if is_repeated:
                raise repeated_key(key)
            if form.keys:
                require_known([key], form.keys, form.title)
            elif form is _SECONDS and ":" not in key and "." not in key:  # no file of a user's
                require_known([key], (OURS, *PEERS), form.title)
        except BadInput as error:
            line = text.count("\n", 0, place) + 1
            raise BadInput(f"{path}:{line}: {error}") from None


def _keys_in(value: Any, form: _Form) -> Iterator[tuple[str, _Form, bool]]:
    """Each key, the form of its object, and whether that has had the key before."""
    if isinstance(value, _Object):
        seen = set()
        for key, inner in value:
            yield key, form, key in seen
            seen.add(key)
            yield from _keys_in(inner, form.inner.get(key) or form.each or _Form())
    elif isinstance(value, list):
        for item in value:
            yield from _keys_in(item, form)
