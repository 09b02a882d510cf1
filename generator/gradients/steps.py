"""A gradient as steps: back through the views that a body reads, and through the ops it calls."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from .drafts import NoGradient, needed_lines, parsed, renamed
from .forward import Forward, whole_tensors

Guards = tuple[tuple[str, bool], ...]  # conditions, outermost first, and how each came out


class Steps:
    def __init__(self, forward: Forward, spell: Callable[[str], str]) -> None:
        """`spell` gives the way to call an op, from its full name."""
        self.forward, self.spell = forward, spell
        self.active = forward.active()
        self._lines: list[tuple[Sequence[str], str]] = []
        self._gains: dict[str, list[tuple[str, Guards]]] = defaultdict(list)
        self._any_tensor = next(iter(forward.incoming.values()))

    def call(self, op: str, *args: object) -> str:
        return f"{self.spell(op if '::' in op else f'aten::{op}')}({', '.join(map(str, args))})"

    def assign(self, names: Sequence[str], value: str, guards: Guards = ()) -> None:
        """Where the guards do not hold, nothing reads the names, so any tensor will do."""
        otherwise = ", ".join([self._any_tensor] * len(names))
        value = _guarded(value, guards, f"({otherwise})")
        self._lines.append((names, ast.unparse(ast.parse(f"{', '.join(names)} = {value}"))))

    def zeros(self, name: str) -> str:
        forward = self.forward
        return self.call("full", forward.shape_of(name), 0, f"dtype={forward.dtype_of(name)}")

    def gradient(self, name: str, known: Guards = ()) -> str | None:
        """All that the name has gained, where the `known` guards hold. It is asked for once."""
        found = None
        for value, guards in self._gains.pop(name, ()):
            more = guards[len(known) :]
            if found:
                value = _guarded(self.call("add.Tensor", found, value), more, found)
            elif more:
                value = _guarded(value, more, self.zeros(name))
            found = self._named(f"grad_{name}", value, known)
        return found

    def _named(self, hint: str, value: str, guards: Guards) -> str:
        if value.isidentifier():
            return value
        self.assign([name := self.forward.names.new(hint)], value, guards)
        return name

    def summed(self, tensor: ast.expr, terms: str, guards: Guards = ()) -> None:
        """Passes on terms that have a shape to which the tensor was broadcast."""
        guards = self._given(tensor, guards)
        terms, shape = self._named("terms", terms, guards), _shape_of(tensor)
        total = self.call("sum.dim_IntList", terms, f"vjp_repeated({terms}.shape, {shape})", True)
        total = f"({terms} if {terms}.shape == {shape} else {self.call('view_copy', total, shape)})"
        self.pull(tensor, total, guards)

    def pull(self, node: ast.expr, gradient: str, guards: Guards = ()) -> None:
        """Passes the gradient of an expression's tensor on to the names in it."""
        if self.active.isdisjoint(whole_tensors(node)):
            return
        definitions = self.forward.rules.defs.definitions
        match node:
            case ast.Name(name):
                self._gains[name].append((gradient, guards))
            case ast.IfExp(test, then, otherwise):
                for arm, holds in ((then, True), (otherwise, False)):
                    self.pull(arm, gradient, (*guards, (ast.unparse(test), holds)))
            case ast.Call(ast.Name("default"), [ast.Name(name) as tensor, otherwise]):
                self.pull(ast.IfExp(parsed(f"{name} is None"), otherwise, tensor), gradient, guards)
            case ast.Call(ast.Name("expand"), [base, _]):
                self.summed(base, gradient, guards)
            case ast.Call(ast.Name(name), args) if name in definitions:
                function = definitions[name][0]
                given = dict(zip((arg.arg for arg in function.args.args), args, strict=True))
                self.pull(_result_of(function, given), gradient, guards)
            case ast.Call(ast.Name(name), [base, *args]):
                while name in _RESHAPES and (inner := _reshaped(base)):
                    base = inner
                undone = self._undone(name, base, [ast.unparse(arg) for arg in args], gradient)
                self.pull(base, undone, self._given(base, guards))
            case _:
                raise NoGradient(f"no gradient passes through '{ast.unparse(node)[:80]}'")

    def _undone(self, view: str, base: ast.expr, args: list[str], gradient: str) -> str:
        shape = _shape_of(base)
        match view, args:
            case _ if view in _RESHAPES:
                return self.call("view_copy", gradient, shape)
            case "permute", [dims]:
                return self.call("permute_copy", gradient, f"vjp_inverse({dims})")
            case "flip", [dims]:
                return self.call("flip", gradient, dims)
            case "box", [starts, counts]:
                margins = f"vjp_margins({shape}, {starts}, {counts})"
                return self.call("constant_pad_nd", gradient, margins)
            case "slice", [dim, start, count, step]:
                dtype = f"dtype={self.forward.dtype_of(min(whole_tensors(base) & self.active))}"
                stop = f"({start}) + ({count}) * ({step})"
                zeros = self.call("full", shape, 0, dtype)
                return self.call("slice_scatter", zeros, gradient, dim, start, stop, step)
        raise NoGradient(f"no gradient passes through the view {view}()")

    def _given(self, tensor: ast.expr, guards: Guards) -> Guards:
        """A view of None is None."""
        while isinstance(tensor, ast.Call) and tensor.args:
            tensor = tensor.args[0]
        name = getattr(tensor, "id", "")
        is_known = (f"{name} is not None", True) in guards or (f"{name} is None", False) in guards
        is_needed = name in self.forward.optional and not is_known
        return (*guards, (f"{name} is not None", True)) if is_needed else guards

    def text(self) -> str:
        """Goes back through the views of the rules, and gives all the steps."""
        forward = self.forward
        for name, value in reversed([*forward.definitions.items()]):
            if gradient := self.gradient(name):
                self.pull(value, gradient)
        finals: dict[str, str] = {}
        for param, result in forward.outgoing.items():
            own = forward.arguments[param]
            found = self.gradient(own)
            # A step that is assigned to the result writes straight into it.
            if found and found not in finals and any(found in names for names, _ in self._lines):
                finals[found] = result
            else:
                self.assign([result], found or self.zeros(own))
        text = "\n".join(needed_lines(self._lines, *finals, *forward.outgoing.values()))
        return re.sub(r"\w+", lambda word: finals.get(word[0], word[0]), text)


_RESHAPES = ("reshape", "flat")


def _reshaped(node: ast.expr) -> ast.expr | None:
    is_reshape = isinstance(node, ast.Call) and ast.unparse(node.func) in _RESHAPES
    return node.args[0] if isinstance(node, ast.Call) and is_reshape else None


def _shape_of(tensor: ast.expr) -> str:
    """Steps cannot make a `flat` view, even for its shape."""
    match tensor:
        case ast.Call(ast.Name("flat"), [base]):
            return f"[prod({_shape_of(base)})]"
        case ast.Call(ast.Name("reshape" | "expand"), [_, shape]):
            return f"({ast.unparse(shape)})"
    return f"({ast.unparse(tensor)}).shape"


def _guarded(value: str, guards: Guards, otherwise: str) -> str:
    for test, holds in reversed(guards):
        then, other = (value, otherwise) if holds else (otherwise, value)
        value = f"({then} if ({test}) else {other})"
    return value


def _result_of(function: ast.FunctionDef, given: dict[str, ast.expr]) -> ast.expr:
    """What a def returns, in its caller's names."""
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                given = {**given, name: renamed(value, given)}
            case ast.Return(ast.expr() as value):
                return renamed(value, given)
            case ast.If():
                break
    raise NoGradient(f"no gradient passes through {function.name}(), which has an 'if' statement")
