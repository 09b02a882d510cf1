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
from opforge.runner.references.indexing import index as advanced_index
from opforge.runner.references.numbers import widen

CATALOG = load_catalog()
ATEN = [name.removeprefix("aten::") for name in CATALOG.names if name.startswith("aten::")]
VALID_CALLS = 60
INVALID_CALLS = 40

# Only these ops take a Python number for a tensor in PyTorch.
TAKE_NUMBERS = ("add.Tensor", "sub.Tensor", "mul.Tensor")
TAKE_ANYTHING = {
    *(f"{test}.Scalar" for test in ("eq", "ne", "lt", "le", "gt", "ge")),
    *("logical_not", "isnan", "isinf", "sign", "prod", "any"),
    *("alias_copy", "detach_copy", "lift_fresh_copy", "nonzero", "_conj_physical"),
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


def by_matrix_product(arguments):
    rows, mode = max(x.shape[-2] for x in tensors(arguments)), arguments["compute_mode"]
    return arguments["p"] == 2 and (mode == 1 or (not mode and rows > 25))


def overwrites_in_parallel(arguments):
    source = arguments["self"]
    written = advanced_index(np.arange(source.size).reshape(source.shape), arguments["indices"])
    repeats = written.size > np.unique(written).size
    return repeats and written.size > 3000 and not arguments["accumulate"]


def has_short_list(arguments):
    return any(isinstance(value, list) and len(value) < 2 for value in arguments.values())


BATCH_NORMS = [name for name in ATEN if "batch_norm" in name]
ANTIALIASED = "_upsample_bilinear2d_aa"
RESIZES = [name for name in ATEN if "upsample" in name]
WINDOWED = [name for name in ATEN if "pool" in name or "_pad" in name] + RESIZES

# Deliberate differences: the reason, the ops, and a test of the arguments and the refusal's words.
ONLY_WE_REFUSE = [
    ("being empty excuses no invalid argument", ATEN, lambda a, _: any_empty(a)),
    ("ranks and integers have limits", ATEN, lambda _, words: re.search(r"\blimit\b", words)),
    ("PyTorch reads out of bounds", BATCH_NORMS, lambda a, _: wrong_channel_count(a)),
    (
        "PyTorch checks the bias's dtype on only some of its paths",
        ["convolution"],
        lambda a, _: a["bias"] is not None and a["bias"].dtype != a["input"].dtype,
    ),
    ("PyTorch crashes", BATCH_NORMS, lambda _, words: "training must be true" in words),
    (
        "PyTorch does not check an index beside a mask that selects nothing",
        ["index.Tensor", "index_put", "index_put_"],
        lambda a, _: any(t.itemsize == 1 and not t.any() for t in tensors_in(a["indices"])),
    ),
    (
        "PyTorch leaves these checks to the functions that call the op",
        ["_pdist_forward", "native_dropout", "grid_sampler_2d"],
        lambda _, words: re.search(r": (p|\w+_mode|self|input) ", words),
    ),
    (
        "PyTorch checks only what the wanted gradients use",
        ["convolution_backward"],
        lambda a, _: not all(a["output_mask"]),
    ),
    (
        "PyTorch lets one 16-bit element overflow, but not two",
        ["scalar_tensor", "full_like", "fill.Scalar"],
        lambda a, words: re.search("fit b?float16", words) and all(t.size == 1 for t in tensors(a)),
    ),
]
ONLY_WE_ACCEPT = [
    (
        "16-bit floats work everywhere",
        ["_cdist_forward", "_pdist_forward", ANTIALIASED],
        lambda _, words: re.search("not implemented for '(Half|BFloat16)'", words),
    ),
    (
        "one entry stands for all, and none for the default",
        WINDOWED,
        lambda a, words: has_short_list(a) and re.search("expected|must (either )?be", words),
    ),
    (
        "as in convolution, output_padding is ignored unless transposed",
        ["convolution_backward"],
        lambda _, words: "output_padding is not supported" in words,
    ),
    (
        "a uint8 mask works on every path",
        ["index_put", "index_put_"],
        lambda _, words: "only supports boolean masks" in words,
    ),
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
        ["_to_copy", "cumsum"],
        lambda a, _: overflows_integer(a["self"], a["dtype"]),
    ),
    (
        "the same cast, into the dtype of self",
        ["select_scatter", "slice_scatter"],
        lambda a, _: overflows_integer(a["src"], a["self"].dtype),
    ),
    ("PyTorch's threads race", ["index_put", "index_put_"], lambda a, _: overwrites_in_parallel(a)),
    (
        "of an empty input, PyTorch returns a copy whatever the result should be",
        ["pixel_unshuffle", "native_dropout"],
        lambda a, _: any_empty(a),
    ),
    (
        "PyTorch multiplies taps that have no weight, so their infinities spread as NaN",
        ["upsample_bilinear2d.vec", ANTIALIASED],
        lambda a, words: any_not_finite(a) and "expected nan" in words,
    ),
    (
        "PyTorch's weights are wrong when the result is one pixel wide",
        [ANTIALIASED],
        lambda a, _: a["output_size"][-1] == 1,
    ),
    (
        "PyTorch finds coordinates in 16 bits, where we use float32",
        ["grid_sampler_2d"],
        lambda a, _: a["grid"].itemsize == 2,
    ),
    (
        "PyTorch may cancel squares in a matrix product, and its maximum skips NaN",
        ["_cdist_forward"],
        lambda a, _: by_matrix_product(a) or (a["p"] == np.inf and any_not_finite(a)),
    ),
    (
        "with alpha 0, PyTorch skips the product for only some dtypes",
        ["addmm"],
        lambda a, words: a["alpha"] == 0 and any_not_finite(a) and "expected nan" in words,
    ),
    (
        "PyTorch's order of steps turns some infinities into NaN",
        [*BATCH_NORMS, "native_layer_norm", "native_group_norm", "var_mean.correction"],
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
    if isinstance(value, np.ndarray) and value.dtype.kind == "c":
        return torch.from_numpy(value.copy())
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
    kwargs.pop("seed", None)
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
    written = [given[p.name] for p in op.schema.params if p.mutable and p.name in given]
    return flatten(result) + written


def comparable(op, arguments, ours, theirs):
    """The results of both sides, less what PyTorch leaves open."""
    if "seed" in arguments and (0 < arguments.get("p", 0.5) < 1):  # the streams differ
        return [[np.zeros_like(x) for x in side] for side in (ours, theirs)]
    if op.schema.short_name == "topk":  # so does the order of ties, and of unsorted results
        source, dim = np.atleast_1d(arguments["self"]), arguments["dim"]
        sides = [
            [np.atleast_1d(values), np.take_along_axis(source, np.atleast_1d(indices), dim)]
            for values, indices in (ours, theirs)
        ]
        return [[np.sort(widen(x) + 0, dim) for x in side] for side in sides]
    if "output_mask" in arguments:
        wanted = zip(ours, theirs, arguments["output_mask"], strict=True)
        return ours, [their if is_wanted else our for our, their, is_wanted in wanted]
    return ours, theirs


def difference_on_valid(torch, op, arguments):
    arguments = without_numbers(op, arguments)
    if arguments.get("divisor_override") == -1 and arguments["self"].dtype == np.int64:
        return None  # a sum that is the lowest integer kills PyTorch with SIGFPE
    theirs = ask_torch(torch, op, arguments)
    if isinstance(theirs, str):
        known = is_known(ONLY_WE_ACCEPT, op, arguments, theirs)
        return None if known else f"PyTorch refuses: {theirs}"
    used = fresh_arguments(op, arguments)
    ours = flatten(get_backend("reference").run(op, used))
    ours += [used[p.name] for p in op.schema.params if p.mutable and not p.keyword_only]
    theirs = [None if tensor is None else from_torch(torch, tensor) for tensor in theirs]
    scales = magnitudes(op, arguments) or []
    problem = compare(
        *comparable(op, arguments, ours, theirs),
        magnitudes=scales + scales[:1] * (len(ours) - len(scales)) or None,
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


def share_of(calls, op):
    """Fewer where a call takes long to draw and to plan."""
    slow = op.schema.family in ("own", "scatter") or op.schema.short_name in WINDOWED
    return calls // 3 if slow else calls


@pytest.mark.parametrize("name", ATEN)
def test_valid_calls_give_pytorchs_results(torch, name):
    op = CATALOG.op(name)
    for index in range(share_of(VALID_CALLS, op)):
        arguments = draw_valid(op, generator(name, index))
        assert difference_on_valid(torch, op, arguments) is None, show(arguments)


@pytest.mark.parametrize("name", ATEN)
def test_pytorch_refuses_invalid_calls_too(torch, name):
    op = CATALOG.op(name)
    turns = range(share_of(INVALID_CALLS, op))
    calls = [draw_invalid(op, generator(name, turn), turn) for turn in turns]
    assert any(calls) or name in TAKE_ANYTHING
    for call in filter(None, calls):
        assert difference_on_invalid(torch, op, call) is None, show(call.arguments)
