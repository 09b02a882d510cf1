"""An entry's `backward`: steps that take the place of the derived gradient."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from opforge.core.errors import SourceError, did_you_mean

from ..registry.load import Entry
from ..registry.source import Snippet, names_in
from ..rules.defs import DefCalls
from .drafts import Draft, NoGradient, derived_name
from .forward import Forward


class Override:
    def __init__(self, entry: Entry, defs: DefCalls) -> None:
        self._snippet = snippet = entry.fields["backward"]
        try:
            self.forward = forward = Forward(entry, defs)
        except NoGradient as why:
            raise SourceError(snippet.locate(), f"it cannot have a gradient: {why}") from None
        for name, gradient in {**forward.incoming, **forward.outgoing}.items():
            if gradient != f"grad_{name}":
                cause = f"grad_{name} is the gradient of {name} here, so rename the other"
                raise SourceError(snippet.locate(), cause)
        self._body = snippet.parse().body
        assigned = {
            n
            for each in self._body
            if isinstance(each, ast.Assign)
            for n in names_in(each.targets[0])
        }
        wanted = [*forward.outgoing.values()]
        forward.outgoing = {
            name: each for name, each in forward.outgoing.items() if each in assigned
        }
        if not forward.outgoing:
            near = next(filter(None, (did_you_mean(name, wanted) for name in sorted(assigned))), "")
            cause = f"no step gives a gradient, such as '{wanted[0]} = op(...)'{near}"
            raise SourceError(snippet.locate(), cause)

    def draft(self, spell: Callable[[str], str]) -> Draft:
        """Steps that read a result have the op run again first."""
        forward, text = self.forward, self._snippet.text.strip()
        results = [result.name for result in forward.rules.results]
        if any(names_in(each).intersection(results) for each in self._body):
            call = f"{spell(forward.entry.name)}({forward.passed(gradients=False)})"
            text = f"{', '.join(results)} = {call}\n{text}"
        return gradient_draft(forward, text)

    def as_entry(self) -> Entry:
        """To be analysed with its op, so that a mistake is reported at its place."""
        entry, draft = self.forward.entry, gradient_draft(self.forward, self._snippet.text)
        texts = {"args": draft.args, "rules": "\n".join(draft.rules)}
        fields = {key: Snippet(text, "", self._snippet.start) for key, text in texts.items()}
        fields["compose"] = self._snippet
        return replace(
            entry, name=draft.name, fields=fields, family="compose", family_fields={}, folds=()
        )


def gradient_draft(forward: Forward, steps: str) -> Draft:
    results = [forward.new_gradient(param) for param in forward.outgoing]
    name = forward.entry.name
    return forward.draft(derived_name(name), doc_of(forward), results, "compose", {"do": steps})


def doc_of(forward: Forward) -> str:
    return f"The gradient of {forward.entry.name}, for {', '.join(forward.outgoing)}."
