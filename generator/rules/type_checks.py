"""The rules that an argument's type stands for, written in the rule language itself."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping

from opforge.core import dtypes
from opforge.core.errors import Mistake
from opforge.core.schema import MAX_RANK, MAX_TENSORS, Kind, Param
from opforge.core.spelling import counted


def rules_for(param: Param, dims: MutableMapping[str, str]) -> Iterator[str]:
    """`dims` maps each pattern name met so far to the argument that gave it its value."""
    match param.kind:
        case Kind.TENSOR:
            yield from _tensor_rules(param, dims)
        case Kind.TENSORS:
            count = f"len({param.name})"
            cause = f"has {{{count}}} tensors, but the limit is {MAX_TENSORS}"
            yield _rule(param, f"{count} <= {MAX_TENSORS}", cause)
            yield from _tensor_rules(param, dims)
        case Kind.INT | Kind.INTS:
            yield from _integer_rules(param)
        case Kind.STR:
            choices = _either([repr(choice) for choice in param.choices])
            choices = choices.replace("{", "{{").replace("}", "}}")
            test = f"{param.name} in {list(param.choices)}"
            yield _rule(param, test, f"is '{{{param.name}}}', but must be {choices}")


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _rule(param: Param, test: str, cause: str) -> str:
    excuse = f"{param.name} is None or " if param.optional else ""
    space = "" if cause.startswith("[") else " "
    return f"assert {excuse}({test}), {param.name + space + cause!r}"


def _update(param: Param, value: str) -> str:
    excuse = f"None if {param.name} is None else " if param.optional else ""
    return f"{param.name} = {excuse}({value})"


def _integer_rules(param: Param) -> Iterator[str]:
    name = param.name
    if param.per_dim:
        cause = f"has {{len({name})}} entries, but the limit is rank {MAX_RANK}"
        yield _rule(param, f"len({name}) <= {MAX_RANK}", cause)
    if param.length is not None:
        if isinstance(param.default, tuple) and param.default and not param.truths:
            yield _update(param, f"{list(param.default)} if len({name}) == 0 else {name}")
        cause = f"is {{{name}}}, but must have {{{param.length}}} entries, or one for all"
        if param.truths:
            cause = f"has {{len({name})}} entries, but must have {{{param.length}}}"
        lengths = param.length if param.truths else f"1, {param.length}"
        yield _rule(param, f"len({name}) in [{lengths}]", cause)
    if param.minimum is not None:
        test = f"{name} >= {param.minimum}"
        if param.kind is Kind.INTS:
            test = f"all(each_entry >= {param.minimum} for each_entry in {name})"
        subject = "each entry " if param.kind is Kind.INTS else ""
        yield _rule(param, test, f"is {{{name}}}, but {subject}must be {param.minimum} or more")
    if param.length is not None and not param.truths:
        yield _update(param, f"[{name}[0]] * ({param.length}) if len({name}) == 1 else {name}")
    if param.axis_of is not None:
        function = "axis" if param.kind is Kind.INT else "axes"
        yield _update(param, f"{function}({name}, {param.axis_of}.rank)")


def _tensor_rules(param: Param, dims: MutableMapping[str, str]) -> Iterator[str]:
    is_list = param.kind is Kind.TENSORS
    tensor = "each_tensor" if is_list else param.name

    def rule(test: str, demand: str) -> str:
        cause = f"is {{{tensor}}}, but {demand}"
        if not is_list:
            return _rule(param, test, cause)
        test = f"each_tensor is None or {test}" if param.holes else test
        each = f"all({test} for each_number, each_tensor in enumerate({param.name}))"
        return _rule(param, each, f"[{{each_number}}] {cause}")

    if param.dtypes in (dtypes.ALL[1:], dtypes.CONVERTIBLE[1:]):
        yield rule(f"{tensor}.dtype != bool", "must not be bool")
    elif param.dtypes == dtypes.FLOATS:
        yield rule(f"is_float({tensor}.dtype)", "must have a float dtype")
    elif not set(param.dtypes) >= set(dtypes.ALL):
        allowed = ", ".join(dtypes.SHORT_NAME_OF[name] for name in param.dtypes)
        yield rule(f"{tensor}.dtype in [{allowed}]", f"must be {_either(list(param.dtypes))}")
    if param.pattern is None:
        return

    pattern = [str(dim) for dim in param.pattern]
    star = next((i for i, dim in enumerate(pattern) if dim.startswith("*")), None)
    fixed = len(pattern) - (star is not None)
    if star is None:
        yield rule(f"{tensor}.rank == {fixed}", f"must have {counted(fixed, 'dim')}")
    elif fixed:
        yield rule(f"{tensor}.rank >= {fixed}", f"must have at least {counted(fixed, 'dim')}")
    for i, dim in enumerate(pattern):
        position = i if star is None or i <= star else i - len(pattern)
        size, where = f"{tensor}.shape[{position}]", f"dim {position}"
        if i == star:
            size = f"{tensor}.shape[{i or ''}:{i + 1 - len(pattern) or ''}]"
            where = f"dims {dim}"
        name = dim.lstrip("*")
        if name.isdigit():
            yield rule(f"{size} == {name}", f"its {where} must be {name}")
        elif name in dims:
            source = dims[name]
            demand = f"its {where} must be {{{name}}}, to match {source} {{{source}}}"
            yield rule(f"{size} == {name}", demand)
        elif name != "_":
            if is_list or param.optional:
                raise Mistake(
                    f"'{name}' must first appear in a single tensor that is never None; use _"
                )
            dims[name] = param.name
            yield f"{name} = {size}"
