"""PyTorch as the second judge: of the references' results, and of what the rules refuse."""

import re
import warnings
import zlib

import numpy as np
import pytest

from opforge.generator.schema import Kind
from opforge.runner.arrays import NUMPY_DTYPES, describe, flatten
from opforge.runner.backends import get_backend
from opforge.runner.backends.reference import magnitudes
from opforge.runner.catalog import load_catalog
from opforge.runner.checking.compare import compare
from opforge.runner.checking.draw import draw_valid, tensors_in
from opforge.runner.checking.invalid import draw_invalid
from opforge.runner.checking.verify import fresh_arguments, is_exact
from opforge.runner.references import number_tensor

CATALOG = load_catalog()
ATEN = [name.removeprefix("aten::") for name in CATALOG.names if name.startswith("aten::")]
VALID_CALLS = 60
INVALID_CALLS = 40

# Only these ops take a Python number for a tensor in PyTorch.
TAKE_NUMBERS = ("add.Tensor", "sub.Tensor", "mul.Tensor")
TAKE_ANYTHING = {
    *(f"{test}.Scalar" for test in ("eq", "ne", "lt", "le", "gt", "ge")),
    *("logical_not", "isnan", "isinf", "sign", "prod", "any"),
    *("alias_copy", "detach_copy", "lift_fresh_copy"),
}


def tensors(arguments):
    return tensors_in(list(arguments.values()))


def any_empty(arguments):
    return any(tensor.size == 0 for tensor in tensors(arguments))


def any_not_finite(arguments):
    return not all(np.isfinite(tensor).all() for tensor in tensors(arguments))


def wrong_channel_count(arguments):
    image, *per_channel = tensors(arguments)
    return image.ndim >= 2 and any(tensor.shape != image.shape[1:2] for tensor in per_channel)


def overflows_integer(source, dtype):
    if dtype is None or dtype.kind not in "iu" or np.asarray(source).dtype.kind in "biu":
        return False
    whole, limits = np.trunc(np.asarray(source, np.float64)), np.iinfo(dtype)
    return not ((limits.min <= whole) & (whole < limits.max + 1)).all()


BATCH_NORM = "_native_batch_norm_legit_no_training"

# Deliberate differences: the reason, the ops, and a test of the arguments and the refusal's words.
ONLY_WE_REFUSE = [
    ("being empty excuses no invalid argument", ATEN, lambda a, _: any_empty(a)),
    ("ranks and integers have limits", ATEN, lambda _, words: re.search(r"\blimit\b", words)),
    ("PyTorch reads out of bounds", [BATCH_NORM], lambda a, _: wrong_channel_count(a)),
    (
        "PyTorch checks the bias's dtype on only some of its paths",
        ["convolution"],
        lambda a, _: a["bias"] is not None and a["bias"].dtype != a["input"].dtype,
    ),
    (
        "PyTorch lets one 16-bit element overflow, but not two",
        ["scalar_tensor", "full_like", "fill.Scalar"],
        lambda a, words: re.search("fit b?float16", words) and all(t.size == 1 for t in tensors(a)),
    ),
]
ONLY_WE_ACCEPT = [
    ("integers work on every path", ["convolution"], lambda _, words: "not implemented" in words),
    (
        "beta is cut to an integer even when the product is empty",
        ["addmm"],
        lambda a, words: a["mat1"].size == 0 and "can't be cast" in words,
    ),
]
OTHER_RESULTS = [
    (
        "PyTorch leaves undefined the cast of a float that the integer dtype cannot hold",
        ["_to_copy"],
        lambda a, _: overflows_integer(a["self"], a["dtype"]),
    ),
    (
        "with alpha 0, PyTorch skips the product for only some dtypes",
        ["addmm"],
        lambda a, words: a["alpha"] == 0 and any_not_finite(a) and "expected nan" in words,
    ),
    (
        "PyTorch's order of steps turns some infinities into NaN",
        [BATCH_NORM, "native_layer_norm", "var_mean.correction"],
        lambda a, words: any_not_finite(a) and "inf, expected nan" in words,
    ),
]


def is_known(differences, op, arguments, words):
    return any(
        op.schema.short_name in names and applies(arguments, words)
        for _reason, names, applies in differences
    )


def without_numbers(op, arguments):
    def as_tensor(value):
        if isinstance(value, list):
            return [as_tensor(item) for item in value]
        return np.array(number_tensor(value)) if isinstance(value, int | float) else value

    if op.schema.short_name in TAKE_NUMBERS:
        return arguments
    names = {p.name for p in op.schema.params if p.kind in (Kind.TENSOR, Kind.TENSORS)}
    return {name: as_tensor(value) if name in names else value for name, value in arguments.items()}


def to_torch(torch, name, value):
    if isinstance(value, list):
        return [to_torch(torch, name, item) for item in value]
    if isinstance(value, np.ndarray):
        bits = torch.from_numpy(value.copy().view(f"i{value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name))
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if isinstance(value, str) and name in ("layout", "memory_format"):
        return getattr(torch, value, value)
    return value


def from_torch(torch, tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(NUMPY_DTYPES["bfloat16"])
    return tensor.numpy()


def split_into(torch, tensor, sizes, dim, *, out):
    """What our `.out` form means. PyTorch's own resizes the buffers."""
    if not all(torch.can_cast(tensor.dtype, buffer.dtype) for buffer in out):
        raise RuntimeError("cannot cast")
    chunks = torch.split_with_sizes(tensor, sizes, dim)
    return [buffer.copy_(chunk) for buffer, chunk in zip(out, chunks, strict=True)]


def ask_torch(torch, op, arguments):
    """The results, or else the words of the refusal."""
    given = {name: to_torch(torch, name, value) for name, value in arguments.items()}
    if "pin_memory" in given:  # we ignore it, and PyTorch would need an accelerator
        given["pin_memory"] = None
    kwargs = {param.name: given.pop(param.name) for param in op.schema.params if param.keyword_only}
    stem, _, overload = op.schema.short_name.partition(".")
    function = getattr(getattr(torch.ops.aten, stem), overload or "default")
    try:
        with warnings.catch_warnings(action="ignore"):
            if op.schema.short_name == "split_with_sizes_copy.out":
                result = split_into(torch, *given.values(), **kwargs)
            else:
                result = function(*given.values(), **kwargs)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        return str(error).partition("\n")[0]
    return flatten(result)


def difference_on_valid(torch, op, arguments):
    arguments = without_numbers(op, arguments)
    theirs = ask_torch(torch, op, arguments)
    if isinstance(theirs, str):
        known = is_known(ONLY_WE_ACCEPT, op, arguments, theirs)
        return None if known else f"PyTorch refuses: {theirs}"
    ours = get_backend("reference").run(op, fresh_arguments(op, arguments))
    problem = compare(
        flatten(ours),
        [from_torch(torch, tensor) for tensor in theirs],
        magnitudes=magnitudes(op, arguments),
        exact=is_exact(op),
        values=op.schema.writes_values,
        stepwise=True,
    ).problem
    return None if problem and is_known(OTHER_RESULTS, op, arguments, problem) else problem


def difference_on_invalid(torch, op, call):
    arguments = without_numbers(op, call.arguments)
    if is_known(ONLY_WE_REFUSE, op, arguments, call.refusal):
        return None
    refused = isinstance(ask_torch(torch, op, arguments), str)
    return None if refused else f"PyTorch accepts, but we say: {call.refusal}"


def show(value):
    if isinstance(value, dict):
        return ", ".join(f"{name}={show(item)}" for name, item in value.items())
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    return describe(value) if isinstance(value, np.ndarray) else str(value)


def generator(name, index):
    return np.random.default_rng([zlib.crc32(name.encode()), index])


@pytest.mark.parametrize("name", ATEN)
def test_valid_calls_give_pytorchs_results(torch, name):
    op = CATALOG.op(name)
    for index in range(VALID_CALLS):
        arguments = draw_valid(op, generator(name, index))
        assert difference_on_valid(torch, op, arguments) is None, show(arguments)


@pytest.mark.parametrize("name", ATEN)
def test_pytorch_refuses_invalid_calls_too(torch, name):
    op = CATALOG.op(name)
    calls = [draw_invalid(op, generator(name, turn), turn) for turn in range(INVALID_CALLS)]
    assert any(calls) or name in TAKE_ANYTHING
    for call in filter(None, calls):
        assert difference_on_invalid(torch, op, call) is None, show(call.arguments)
