import shlex

import numpy as np
import pytest

from opforge.checker.arguments.calls import read_call
from opforge.checker.arguments.spelling import MOST_TYPED_IN, spell_call
from opforge.checker.cases.valid import generate_valid
from opforge.core.arrays import describe
from opforge.core.errors import OpError
from opforge.runner.catalog import load_catalog

CATALOG = load_catalog()


def read(line, seed=0):
    name, *words = shlex.split(line)
    return read_call(CATALOG, name, words, seed, copies=1)


def tensor(word):
    return read_call(CATALOG, "_conj_physical", [word], 0)[1]["self"]


@pytest.mark.parametrize(
    "word, expected",
    [
        ("2x6", "float32[2,6]"),
        ("5", "float32[5]"),
        ("0x3", "float32[0,3]"),
        ("f16:2x6", "float16[2,6]"),
        ("i64:4", "int64[4]"),
        ("f32[2,6]", "float32[2,6]"),
        ("f32[]", "float32[]"),
        ("bool:3", "bool[3]"),
        ("bf16:2X3", "bfloat16[2,3]"),
        ("2\N{MULTIPLICATION SIGN}3", "float32[2,3]"),
        ("(2, 3)", "float32[2,3]"),
        ("fp16[2, 3]", "float16[2,3]"),
        ("torch.float64:1", "float64[1]"),
        ("2X3", "float32[2,3]"),
        ("2 x 3", "float32[2,3]"),
        ("(3,)", "float32[3]"),
        ("half:2x3", "float16[2,3]"),
        ("FP16:2x3", "float16[2,3]"),
        ("torch.float16[2, 3]", "float16[2,3]"),
        ("torch.Size([2, 3])", "float32[2,3]"),
    ],
)
def test_random_tensors(word, expected):
    assert describe(tensor(word)) == expected


@pytest.mark.parametrize(
    "word, expected",
    [
        ("@1,2,3", np.float32([1, 2, 3])),
        ("i64@0,2,1", np.int64([0, 2, 1])),
        ("@[[1,2],[3,nan]]", np.float32([[1, 2], [3, np.nan]])),
        ("f64@-inf,1e-300", np.float64([-np.inf, 1e-300])),
        ("i64@9223372036854775807,-9223372036854775808", np.int64([2**63 - 1, -(2**63)])),
        ("i32@7", np.int32([7])),
        ("i32[]@7", np.array(7, np.int32)),
        ("u8:2x2@1,2,3,4", np.uint8([[1, 2], [3, 4]])),
        ("@true,False", np.array([True, False])),
        ("i64@[]", np.int64([])),
        ("@[[],[]]", np.zeros((2, 0), np.float32)),
        ("@1-2j,3", np.complex64([1 - 2j, 3])),
        ("c128[]@infj", np.array(complex(0, np.inf))),
    ],
)
def test_typed_in_tensors(word, expected):
    np.testing.assert_array_equal(tensor(word), expected, strict=True)


@pytest.mark.parametrize(
    "line, name, expected",
    [
        ("add.Tensor 2 @2.5", "other", 2.5),
        ("add.Tensor 2 @2", "other", 2),
        ("add.Tensor 2 2 alpha=-2", "alpha", -2),
        ("add.Tensor 2 2 alpha=2.0", "alpha", 2.0),
        ("add.Tensor 2 2 alpha=true", "alpha", True),
        ("hardtanh 2 -inf", "min_val", -np.inf),
        ("broadcast_to 3x1x8 -1,5,-1", "size", [-1, 5, -1]),
        ("broadcast_to 3 '[1, 2, 3]'", "size", [1, 2, 3]),
        ("empty '[]'", "size", []),
        ("empty 2x0x3", "size", [2, 0, 3]),
        ("empty 4", "size", [4]),
        ("empty 4 dtype=f16", "dtype", np.dtype("float16")),
        ("empty 4 dtype=half", "dtype", np.dtype("float16")),
        ("empty 4 dtype=torch.float16", "dtype", np.dtype("float16")),
        ("empty 2X3", "size", [2, 3]),
        ("empty '2 \N{MULTIPLICATION SIGN} 3'", "size", [2, 3]),
        ("empty '(2, 3)'", "size", [2, 3]),
        ("empty 'torch.Size([2, 3])'", "size", [2, 3]),
        ("empty 1,1,1,1 memory_format=torch.channels_last", "memory_format", "channels_last"),
        ("empty 4 dtype=None", "dtype", None),
        ("sum 2x3 -1", "dim", [-1]),
        ("sum 2x3 none", "dim", None),
        ("sum 2x3 keepdim=True 0", "keepdim", True),
        ("gelu 2 approximate=none", "approximate", "none"),
        ("gelu 2 approximate=tanh", "approximate", "tanh"),
        ("native_layer_norm 2x3 3 none none 1", "eps", 1.0),
        ("upsample_nearest2d.vec 1x1x2x2 none 2,1.5", "scale_factors", [2.0, 1.5]),
        ("rand 3", "seed", 0),
        ("rand 3 seed=-4", "seed", -4),
    ],
)
def test_the_parameter_decides_how_a_word_is_read(line, name, expected):
    got = read(line)[1][name]
    assert (got, type(got)) == (expected, type(expected))


@pytest.mark.parametrize(
    "word, expected",
    [
        ("2x3,4x3", ["float32[2,3]", "float32[4,3]"]),
        ("[f16[2,3], i64@[0,2]]", ["float16[2,3]", "int64[2]"]),
        ("[2,3],[4,3]", ["float32[2,3]", "float32[4,3]"]),
        ("2x3", ["float32[2,3]"]),
        ("[]", []),
    ],
)
def test_lists_of_tensors(word, expected):
    assert [describe(t) for t in read_call(CATALOG, "cat", [word], 0)[1]["tensors"]] == expected


@pytest.mark.parametrize(
    "line, expected",
    [
        ("mul 2x3 2.5", "mul.Scalar"),
        ("mul 2x3 3", "mul.Scalar"),
        ("mul 2x3 2x3", "mul.Tensor"),
        ("mul 2x3 f32:3", "mul.Tensor"),
        ("mul 2x3 @2.5", "mul.Tensor"),
        ("mul.Tensor 2x3 3", "mul.Tensor"),
        ("aten.mul.Tensor 2x3 3", "mul.Tensor"),
        ("aten.mul 2x3 3", "mul.Scalar"),
        ("torch.ops.aten.neg.default 2", "neg"),
        ("torch.ops.aten.split_with_sizes_copy.default 3 1,2", "split_with_sizes_copy"),
        ("split_with_sizes_copy 2x3 1,2 dim=1", "split_with_sizes_copy"),
        ("split_with_sizes_copy 2x3 1,2 dim=1 out=2x4,2x2", "split_with_sizes_copy.out"),
        ("split_with_sizes_copy.out 2x3 1,2 1 out=2x4,2x2", "split_with_sizes_copy.out"),
    ],
)
def test_the_words_decide_the_overload(line, expected):
    assert read(line)[0].schema.short_name == expected


def test_a_tensor_without_a_dtype_gets_one_that_its_parameter_allows():
    arguments = read("where 2x3 2x3 3")[1]
    assert [a.dtype.name for a in arguments.values()] == ["bool", "float32", "float32"]
    assert describe(read("embedding 5x2 @0,4")[1]["indices"]) == "int64[2]"


def test_random_indices_cover_their_range_and_typed_ones_are_kept():
    assert set(read("embedding 7x2 500")[1]["indices"].tolist()) == set(range(7))
    assert set(read("gather 2x5 -1 i32:2x200")[1]["index"].flat) == set(range(5))
    assert read("embedding 7x2 i64@99,-1")[1]["indices"].tolist() == [99, -1]
    assert set(read("repeat_interleave i64:300")[1]["repeats"].tolist()) == set(range(10))


def test_the_seed_decides_the_data():
    first, again, other = (read("add.Tensor 50 50", seed)[1] for seed in (1, 1, 2))
    assert np.array_equal(first["self"], again["self"])
    assert not np.array_equal(first["self"], other["self"])
    assert not np.array_equal(first["self"], first["other"])


def test_an_index_list_may_have_holes():
    absent, drawn = read("index 2x5 none,200")[1]["indices"]
    assert absent is None and set(drawn.tolist()) <= set(range(-5, 5))


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "c64", "bool"])
def test_values_can_be_spelled_exactly(dtype):
    op, arguments = read(f"_conj_physical {dtype}:5x9")
    if "f" in dtype:
        arguments["self"][0, :4] = [-0.0, np.inf, np.nan, 2.0**-24]
    words = spell_call(op, arguments, all_values=True)
    assert (
        read_call(CATALOG, "_conj_physical", words, 1)[1]["self"].tobytes()
        == arguments["self"].tobytes()
    )


def test_files_in_words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a=b@1.npy", np.int8([1, 2]))
    np.savez("d.npz", x=np.int8([3]), y=np.int8([4]))
    tensors = read("cat ./a=b@1.npy,d.npz:y")[1]["tensors"]
    assert [t.tolist() for t in tensors] == [[1, 2], [4]]


@pytest.mark.parametrize(
    "line, message",
    [
        ("gelu flaot32:2", "unknown dtype 'flaot32'; did you mean 'float32'"),
        ("empty 2 dtype=f166", "did you mean 'f16'"),
        ("gelu 2 aproximate=tanh", "no argument named 'aproximate'; did you mean 'approximate'"),
        ("gelu 2 approximate=tahn", "one of none, tanh; did you mean 'tanh'"),
        ("gelu 2 tanh", "one argument too many; give approximate as name=value"),
        ("gelu 2 self=3", "self is given twice"),
        ("mm 2x3", "mm: mat2 is missing"),
        ("gelu none", "not optional"),
        ("gelu ''", "the word is empty"),
        ("gelu 2x", "write a tensor as 2x3"),
        ("gelu data.csv", "write a tensor as 2x3"),
        ("gelu '__import__(\"os\").getpid()'", "write a tensor as 2x3"),
        ("gelu f32", "it has no shape"),
        ("gelu 2x-3", "negative size, -3"),
        ("add.Tensor 2 2.5", "for the number, write @2.5"),
        ("gelu @[[1,2],[3]]", r"rows differ in shape: \[2\] and \[1\]"),
        ("gelu @[1,[2]]", "mixes numbers and lists"),
        ("gelu @[1, 2]", "a ']' is missing; quote"),
        ("gelu @1,,2", "an item is missing"),
        ("gelu @1,2**3", r"'2\*\*3' is not a number"),
        ("clone i8@1,128", "128 does not fit int8"),
        ("clone i64@1.5,2", "1.5 does not fit int64"),
        ("clone i64@nan,2", "nan does not fit int64"),
        ("clone f16@70000,1", "70000.0 does not fit float16"),
        ("clone f32@1j,2", "1j does not fit float32"),
        ("cat none,2", "cannot hold none"),
        ("clone 2x2@1,2,3", "holds 4 values, not 3"),
        ("cat i64@0,2,1", "typed-in values need brackets"),
        ("sum 2x3 1.5", "'1.5' is not an integer"),
        ("sum 2x3 0 maybe", "neither true nor false"),
        ("mul 2x3 oops", r"(?s)none of its overloads.*mul\.(Tensor|Scalar).*mul\.(Tensor|Scalar)"),
    ],
)
def test_a_bad_word_is_explained(line, message):
    with pytest.raises(OpError, match=message):
        read(line)


@pytest.mark.parametrize(
    "name, word, limit",
    [
        ("gelu", "x".join("1" * 17), "limit on rank is 16"),
        ("gelu", "@" + "[" * 5000 + "]" * 5000, "limit on rank is 16"),
        ("gelu", "10000000x10000000", "memory"),
        ("gelu", "0x4000000000x4000000000", "64 bits"),
        ("gelu", "f" + " " * 100_000 + "!", "write a tensor as"),
        ("gelu", "9" * 5000, "does not fit int64"),
        ("cat", ",".join(["1"] * 10_001), "the limit is 10,000"),
    ],
    ids=["rank", "nesting", "memory", "strides", "blanks", "digits", "list"],
)
def test_limits(name, word, limit):
    with pytest.raises(OpError, match=limit):
        read_call(CATALOG, name, [word], 0)


@pytest.mark.parametrize(
    "line, message",
    [("mul 10000000x1 1x10000000", "available memory"), ("mm 9000x9000 8000x2", "mat2")],
)
def test_a_hopeless_call_is_refused_before_large_tensors_are_drawn(monkeypatch, line, message):
    monkeypatch.setattr(
        "opforge.checker.arguments.calls.random_array", lambda *_: pytest.fail("it drew")
    )
    with pytest.raises(OpError, match=message):
        read(line)


def essence(value):
    """What spelling promises to keep."""
    if isinstance(value, list):
        return [essence(item) for item in value]
    if isinstance(value, np.ndarray):
        typed_in = value.dtype.kind in "iu" and value.size <= MOST_TYPED_IN
        return describe(value), value.tolist() if typed_in else None
    return repr(value)


@pytest.mark.parametrize("name", CATALOG.names)
def test_a_spelled_call_reads_back(name):
    op = CATALOG.op(name)
    for seed in range(10):
        arguments = generate_valid(op, np.random.default_rng(seed))
        words = spell_call(op, arguments)
        through_a_shell = shlex.split(" ".join(words))
        assert [shlex.quote(word) for word in through_a_shell] == words
        for spelling in (words, through_a_shell):
            same_op, read_back = read_call(CATALOG, name, spelling, seed)
            assert same_op.schema == op.schema
            assert essence([*read_back.values()]) == essence([*arguments.values()]), words


@pytest.mark.parametrize("name", CATALOG.names)
def test_no_words_give_a_valid_call(name):
    for seed in range(10):
        op, arguments = read_call(CATALOG, name, [], seed)
        assert op.schema.name == name
        op.plan(arguments)  # raises OpError unless valid
