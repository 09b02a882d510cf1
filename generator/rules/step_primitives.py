"""How the steps of `compose` are spelled in Python and in C, as (result, Python, C).

In Python, `the_steps` is a `Steps` of core/composed.py. The C is in templates/c/runtime/steps.h."""

from __future__ import annotations

from opforge.core.schema import Kind

from .spellings import SPELLINGS


def _method(name: str, result: Kind) -> tuple[Kind, str, str]:
    return result, f"the_steps.{name}({{all}})", f"of_step_{name}(call, &the_steps, {{all}})"


STEP_SPELLINGS: dict[str, tuple[Kind | None, str, str]] = {
    # The op's name, its place among the callees, its arguments, room for its results, and the
    # results of ours that it may write straight into.
    "step": (
        Kind.TENSORS,
        "the_steps.call({0}, {2})",
        "of_step(call, &the_steps, {1}, {2}, OF_ROOM({3}), {4})",
    ),
    "step_arguments": (Kind.BOOL, "[{all}]", "OF_VALUES({all})"),
    **{
        f"pass_{kind.name}": (kind, "{0}", f"OF_PASS({spelling.c_member}, {{0}})")
        for kind, spelling in SPELLINGS.items()
    },
    "pass_if": (None, "({1} if {0} else None)", "of_pass_if({all})"),
    "pass_none": (Kind.BOOL, "None", "OF_PASS_NONE"),
    "step_number": (Kind.TENSOR, "rt.constant({0})", "OF_NUMBER_TENSOR({0})"),
    "step_floats": (Kind.FLOATS, "[{all}]", "OF_FLOATS({all})"),
    "step_tensors": (Kind.TENSORS, "[{all}]", "OF_TENSORS({all})"),
    "step_item": (Kind.TENSOR, "{0}", "*({0})"),
    "step_list": (Kind.TENSORS, "list[rt.Tensor]()", "OF_GROWING_LIST"),
    "step_appended": _method("appended", Kind.TENSORS),
    "step_stored": _method("stored", Kind.TENSOR),
    "step_copy": _method("copy", Kind.TENSOR),
    "step_expect": _method("expect", Kind.BOOL),
    "step_deliver": _method("deliver", Kind.BOOL),
}
BUILDERS = ("step_stored", "step_copy")  # in C, they return storage and not a pointer to it
