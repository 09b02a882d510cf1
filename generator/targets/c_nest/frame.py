"""The struct that all of a nest's functions share: its arrays, its uniforms and its tilings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from opforge.core.expr import Apply, Element, Expr, Number, Uniform, parts_of
from opforge.core.nest import Array, Nest, elements_in, evaluated_by

from ...rules.printing import CPrinter, c_number
from .scopes import Names


class Frame:
    def __init__(self, nest: Nest, arrays: Mapping[str, Array]) -> None:
        self._spans: dict[str, str] = {}
        self.names, self.arrays = Names(), arrays
        self.fields: list[str] = []
        self.given: list[tuple[str, str]] = []  # the fields that the rules fill, and with what
        printer = CPrinter()
        for array in arrays.values():
            self.fields.append(f"const of_tensor *{self.names.of('array', array.name)}")
            if array.tensor is not None:
                self.given.append((self.names.of("array", array.name), printer.expr(array.tensor)))
        roots = (node for each in nest.validation + nest.statements for node in evaluated_by(each))
        nodes = [part for node in roots for part in parts_of(node)]
        for name, value in nest.uniforms:
            if Uniform(name) in nodes:
                self._add_value("of_real", name, f"of_real_from({printer.expr(value)}, OF_COMPUTE)")
            else:
                self._add_value("int64_t", name, printer.expr(value.args[0]))
        for name, value in nest.flags:
            self._add_value("bool", name, printer.expr(value))

    def _add_value(self, kind: str, name: str, text: str) -> None:
        self.fields.append(f"{kind} {self.names.of('value', name)}")
        self.given.append((self.names.of("value", name), text))

    def add(self, kind: str, hint: str) -> str:
        name = self.names.new(hint)
        self.fields.append(f"{kind} {name}".replace("* ", "*"))
        return name

    def array(self, name: str) -> str:
        return f"frame->{self.names.of('array', name)}"

    def size(self, size: Expr) -> str:
        if isinstance(size, Number):
            return c_number(size.value)
        assert isinstance(size, Uniform)
        return f"frame->{self.names.of('value', size.name)}"

    def sizes(self, sizes: Sequence[Expr]) -> str:
        return listed([self.size(size) for size in sizes])

    def memory(self, array: Array) -> str:
        """Where a temporary is described, and its dtype."""
        dtype = "OF_INT64" if array.is_integer else "OF_COMPUTE"
        return f"&frame->{self.add('of_tensor', f'{array.name}_memory')}, {dtype}"

    def temporary(self, array: Array, is_dense: bool) -> str:
        """The line that plans it."""
        home = self.array(array.home) if array.home else "NULL"
        arguments = f"{self.memory(array)}, {self.sizes(array.shape)}, {home}"
        return f"{self.array(array.name)} = of_temporary(call, {arguments}, {truth(is_dense)});"

    def new_spans(self, estimates: Iterable[Expr]) -> Iterator[str]:
        """Declares the spans of the tensors that they need, so that each is scanned once."""
        for name in (element.name for element in elements_in(*estimates)):
            if name not in self._spans:
                self._spans[name] = span = self.names.new(f"{name}_span")
                yield f"const of_span {span} = of_span_of({self.array(name)});"

    def is_below(self, estimate: Expr, size: Expr) -> str:
        return f"of_is_below({self._estimate(estimate)}, {self.size(size)})"

    def _estimate(self, node: Expr) -> str:
        if isinstance(node, Element):
            return self._spans.get(node.name) or f"of_span_of({self.array(node.name)})"
        if isinstance(node, Apply):
            return f"of_span_{node.name}({', '.join(map(self._estimate, node.args))})"
        return f"of_exactly({self.size(node)})"


def listed(items: Sequence[str]) -> str:
    return f"OF_INTS({', '.join(items)})" if items else "OF_NO_INTS"


def truth(value: bool) -> str:
    return "true" if value else "false"
