"""The gradients of some ops, as the text of a registry that extends theirs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from opforge.core.errors import Mistake, SourceError
from opforge.core.paths import REGISTRY
from opforge.core.schema import NESTS, NO_BODY

from .analyze import Analyser
from .gradients.composed import ComposedGradient
from .gradients.drafts import Draft, Gradient, NoGradient, derived_name, registry_text
from .gradients.formulas import DOT, FormulaGradient
from .gradients.forward import Forward
from .gradients.kernels import Kernel
from .gradients.nests import NestGradient
from .gradients.overrides import Override, doc_of, gradient_draft
from .gradients.steps import Steps
from .registry.load import Entry, read_registry
from .registry.yaml_file import YamlFile
from .rules.lists import Seq

_FORMULAS = ("map", "reduce", "matmul")


@dataclass(frozen=True)
class Derivation:
    text: str
    gradients: Mapping[str, Gradient]  # by the forward op's name
    reasons: Mapping[str, str]  # why the others have none


def derive(registry: Path, names: Iterable[str]) -> Derivation:
    """Of the registry's ops and the built-in ones."""
    deriver, gradients, reasons = _Deriver(registry), {}, {}
    for name in names:
        try:
            gradients[name] = deriver.gradient(name)
        except NoGradient as cause:
            reasons[name] = str(cause)
    extends = None if registry == REGISTRY else str(registry.resolve())
    texts = deriver.texts_for(each.name for each in gradients.values())
    return Derivation(registry_text(texts, extends), gradients, reasons)


class _Deriver:
    def __init__(self, registry: Path) -> None:
        self._analyser = Analyser(registry)
        self._analyser.add(read_registry(YamlFile("gradients", registry_text([]))))
        self._known: dict[str, Gradient | NoGradient] = {}
        self._texts: dict[str, str] = {}  # of the derived entries

    def gradient(self, name: str) -> Gradient:
        if name not in self._known:
            self._known[name] = NoGradient("it is a step of its own gradient")
            try:
                self._known[name] = self._derived(self._analyser.entries[name])
            except NoGradient as why:
                self._known[name] = why
            except (SourceError, Mistake) as error:
                cause = f"the entry that was derived is refused: {getattr(error, 'cause', error)}"
                self._known[name] = NoGradient(cause)
        if isinstance(found := self._known[name], NoGradient):
            raise found
        return found

    def texts_for(self, names: Iterable[str]) -> list[str]:
        """With those of the derived entries that they call."""
        found = list(names)
        for name in found:
            composition = self._analyser.op(name).composition
            called = composition.callees if composition else ()
            found += [each for each in called if each in self._texts and each not in found]
        return [self._texts[name] for name in found]

    def _derived(self, entry: Entry) -> Gradient:
        if "backward" in entry.fields:
            override = Override(entry, self._analyser.defs())
            forward, draft = override.forward, override.draft(self._spelled)
        else:
            forward = Forward(entry, self._analyser.defs())
            draft = self._draft(forward)
        self._add(draft)
        return Gradient(draft.name, tuple(forward.incoming), tuple(forward.outgoing))

    def _draft(self, forward: Forward) -> Draft:
        entry, formula, kernel = forward.entry, None, None
        if entry.family in _FORMULAS:
            formula = FormulaGradient(forward)
            is_plain = formula.factors and formula.is_product_alone
            kernel = None if is_plain else formula.kernel()
        elif entry.family in NESTS:
            kernel = NestGradient(forward).kernel()
        if kernel and kernel.is_whole:
            return replace(kernel.draft, name=derived_name(entry.name), doc=doc_of(forward))
        steps = Steps(forward, self._spelled)
        if "compose" in entry.fields:
            ComposedGradient(steps, self._analyser.callees(entry), self.gradient).add_steps()
        elif entry.family == "copy":
            _add_copy(steps)
        elif entry.family not in (*_FORMULAS, *NESTS):
            body = "no body" if entry.family == NO_BODY else f"a body of the family {entry.family}"
            raise NoGradient(f"it has {body}; give its entry a 'backward'")
        elif kernel:
            steps.active |= {formula.product} if formula else set()
            self._add_kernel(steps, kernel)
        if formula and formula.product:
            self._add_product(steps, formula)
        return gradient_draft(forward, steps.text())

    def _add_kernel(self, steps: Steps, kernel: Kernel) -> None:
        for names, arguments, draft in kernel.preparation:
            self._add(draft)
            steps.assign(names, steps.call(draft.name, arguments))
        self._add(kernel.draft)
        steps.assign(
            [*kernel.results], steps.call(kernel.draft.name, steps.forward.passed([*kernel.extra]))
        )
        for result, operand in kernel.results.items():
            (steps.summed if operand.is_broadcast else steps.pull)(ast.Name(operand.name), result)

    def _add_product(self, steps: Steps, formula: FormulaGradient) -> None:
        forward, (a, b) = steps.forward, formula.factors
        whole = next(iter(forward.incoming.values()))
        if not (gradient := whole if formula.is_product_alone else steps.gradient(formula.product)):
            return
        self._add(DOT)
        turned_a, turned_b = (f"permute({x}, vjp_transposed({x}.rank))" for x in (a, b))
        for factor, operands in ((a, (gradient, turned_b)), (b, (turned_a, gradient))):
            steps.pull(ast.Name(factor), steps.call(DOT.name, *operands, forward.dtype_of(factor)))

    def _add(self, draft: Draft) -> None:
        """Analyses it at once, so that one op's failure costs no other its gradient."""
        if draft.name in self._texts:
            return
        if draft.name in self._analyser.entries:
            raise NoGradient(f"its gradient would be {draft.name}, which is taken; rename that op")
        registry = read_registry(YamlFile(draft.name, registry_text([text := draft.text()])))
        self._analyser.add(replace(registry, defs=None))
        self._analyser.op(draft.name)
        self._texts[draft.name] = text

    def _spelled(self, name: str) -> str:
        """With its namespace, if another has an op of that name."""
        namespace, _, short = name.partition("::")
        stem = short.partition(".")[0]
        others = (each.partition("::") for each in self._analyser.entries)
        is_shared = any(
            rest.partition(".")[0] == stem and own != namespace for own, _, rest in others
        )
        return f"{namespace}.{short}" if is_shared else short


def _add_copy(steps: Steps) -> None:
    forward = steps.forward
    if not (fields := forward.entry.family_fields):
        return
    source, target = (fields[key].expression() for key in ("from", "to"))
    if isinstance(forward.rules.lower(source, forward.rules.scope.within(fields["from"])), Seq):
        raise NoGradient("it copies several views; give its entry a 'backward'")
    name = target.id if isinstance(target, ast.Name) else forward.define("target", target)
    gradient = forward.gradient_of(name)
    fits = isinstance(source, ast.Name) and forward.have_one_shape(source.id, name)
    (steps.pull if fits else steps.summed)(source, gradient)
