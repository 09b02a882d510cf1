"""remap_indices_update_utils on every backend, against values worked out here."""

import os
import resource
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import opforge

OP = "fbgemm::remap_indices_update_utils"
REMAPPED = [12, 10, 12, 23, 21, 23, 23]
COUNTS = [1, 0, 2, 0, 1, 0, 3]

both_widths = pytest.mark.parametrize("dtype", [np.int32, np.int64])


@pytest.fixture(params=["cpu", "portable", "reference"])
def remap(request):
    return lambda arguments: opforge.call(OP, backend=request.param, **arguments)


def call(dtype=np.int64, **changes):
    """Two features, over tables of three and four rows. Lists take the dtype that is expected."""
    arguments = {
        "iter": 0,
        "buffer_idx": [0, 1],
        "feature_lengths": [3, 4],
        "feature_offsets": [0, 3],
        "values": [2, 0, 2, 3, 1, 3, 3],
        "address_lookup": [10, 11, 12, 20, 21, 22, 23],
        "row_util": [0] * 7,
        "buffer_offsets": [0, 3, 7],
    } | changes
    dtypes = {"buffer_idx": np.int32, "values": dtype, "row_util": np.float32}
    for name, value in arguments.items():
        if isinstance(value, list) and name != "full_values_list":
            arguments[name] = np.array(value, dtypes.get(name, np.int64))
    return arguments


def one_feature(values, row_util, **changes):
    rows = len(row_util)
    address = np.broadcast_to(np.int64(0), rows)
    table = {"buffer_offsets": [0, rows], "address_lookup": address, "row_util": row_util}
    feature = {"buffer_idx": [0], "feature_lengths": [len(values)], "feature_offsets": [0]}
    return call(values=values, **(table | feature | changes))


def written(arguments):
    return arguments["values"].tolist(), arguments["row_util"].tolist()


def random_call(rng, dtype, tables, features, rows, lengths, with_full):
    """Features share tables, lie in any order with gaps between them, and may be empty."""
    edges = np.cumsum([2, *rng.choice(rows, tables)])
    table = rng.integers(tables, size=features, dtype=np.int32)
    length = rng.choice(lengths, features)
    order = rng.permutation(features)
    start = np.empty(features, np.int64)
    start[order] = np.cumsum(length[order] + 1) - length[order]
    values = np.full(length.sum() + features, -5, dtype)

    def indices(feature, count):
        drawn = rng.zipf(1.3, count) if feature % 2 else rng.integers(2**40, size=count)
        return drawn % np.diff(edges)[table[feature]]

    for feature in range(features):
        values[start[feature] :][: length[feature]] = indices(feature, length[feature])
    full = [
        indices(feature, rng.choice(lengths)).astype(rng.choice(["int32", "int64"]))
        for feature in range(features)
    ]
    return call(
        buffer_idx=table,
        feature_lengths=length,
        feature_offsets=start,
        values=values,
        address_lookup=rng.integers(-(2**31), 2**31, edges[-1]),
        # Large enough that each addition rounds, so their order shows.
        row_util=rng.uniform(0, 2**26, edges[-1]).astype(np.float32),
        buffer_offsets=edges,
        full_values_list=full if with_full else None,
    )


def by_the_book(arguments):
    values, util = written(arguments)
    full, address = arguments["full_values_list"], arguments["address_lookup"].tolist()
    for feature, length in enumerate(arguments["feature_lengths"]):
        if length == 0:
            continue
        start = arguments["feature_offsets"][feature]
        base = int(arguments["buffer_offsets"][arguments["buffer_idx"][feature]])
        own = values[start : start + length]
        if arguments.get("update_util") is not False:
            for v, count in Counter(full[feature].tolist() if full else own).items():
                util[base + v] = float(np.float32(util[base + v] + count))
        values[start : start + length] = [address[base + v] for v in own]
    return values, util


@both_widths
def test_remaps_in_place_and_counts(remap, dtype):
    arguments = call(dtype)
    assert remap(arguments) is arguments["values"]
    assert written(arguments) == (REMAPPED, COUNTS)


def test_updates_on_schedule(remap):
    updated = []
    for step in [*range(-2, 160), 39 * 2**40 - 1, 2**63 - 1]:
        arguments = call(iter=step)
        remap(arguments)
        assert written(arguments) in [(REMAPPED, COUNTS), (REMAPPED, [0] * 7)]
        if arguments["row_util"].any():
            updated.append(step)
    assert updated == [*range(-2, 10), 18, 37, 38, 56, 75, 77, 94, 116, 155, 39 * 2**40 - 1]


@pytest.mark.parametrize(("step", "update", "counts"), [(11, True, COUNTS), (0, False, [0] * 7)])
def test_update_util_overrides_the_schedule(remap, step, update, counts):
    arguments = call(iter=step, update_util=update)
    remap(arguments)
    assert written(arguments) == (REMAPPED, counts)


@both_widths
def test_counts_come_from_the_full_values_when_given(remap, dtype):
    arguments = call(dtype, full_values_list=[np.int32([1, 1, 0, 1, 1]), np.int64([])])
    remap(arguments)
    assert written(arguments) == (REMAPPED, [1, 4, 0, 0, 0, 0, 0])


def test_full_values_are_not_read_without_an_update(remap):
    arguments = call(full_values_list=[np.int64([99]), np.int64([-1])], update_util=False)
    remap(arguments)
    assert written(arguments) == (REMAPPED, [0] * 7)


@pytest.mark.parametrize(
    "changes", [{"buffer_offsets": []}, {"buffer_offsets": [5]}, {"values": []}], ids=str
)
def test_returns_at_once_without_tables_or_values(remap, changes):
    arguments = call(buffer_idx=[-1, 99], feature_offsets=[-3], **changes)
    before = written(arguments)
    assert remap(arguments) is arguments["values"]
    assert written(arguments) == before


@both_widths
@pytest.mark.parametrize("junk", [-1, 2**31 - 1])
def test_entries_of_an_empty_feature_are_not_read(remap, dtype, junk):
    arguments = call(
        dtype,
        buffer_idx=[0, junk, 1],
        feature_lengths=[3, 0, 4],
        feature_offsets=[0, junk * 2**32, 3],
        full_values_list=[np.int64([0]), np.int64([junk]), np.int64([2, 2])],
    )
    remap(arguments)
    assert written(arguments) == (REMAPPED, [1, 0, 0, 0, 0, 2, 0])


def test_values_that_no_feature_owns_are_left_alone(remap):
    arguments = call(values=[-9, 3, 99, 1, 1, 77], feature_lengths=[2, 1], feature_offsets=[3, 1])
    remap(arguments)
    assert written(arguments) == ([-9, 23, 99, 11, 11, 77], [0, 2, 0, 0, 0, 0, 1])


def test_only_addresses_in_use_must_fit(remap):
    arguments = call(np.int32, address_lookup=[-(2**31), 2**40, 2**31 - 1, 2**31, 21, -(2**40), 23])
    remap(arguments)
    assert written(arguments) == ([2**31 - 1, -(2**31), 2**31 - 1, 23, 21, 23, 23], COUNTS)


def test_int64_values_take_any_address(remap):
    arguments = one_feature([1, 0], [0, 0], address_lookup=[-(2**63), 2**63 - 1])
    remap(arguments)
    assert written(arguments) == ([2**63 - 1, -(2**63)], [1, 1])


# A small table is counted densely, and a large one is hashed.
small_and_large = pytest.mark.parametrize("rows", [37, 5000])


@small_and_large
def test_one_addition_per_distinct_value_and_feature(remap, rows):
    # At 2**24, adding 1 changes nothing. Row 0 gets 1 + 1, row 1 gets 2, and row 2 gets 1, then 2.
    arguments = one_feature(
        [0, 1, 2, 1, 2, 0, 2],
        [2**24] * rows,
        buffer_idx=[0, 0],
        feature_lengths=[4, 3],
        feature_offsets=[0, 4],
    )
    remap(arguments)
    assert (arguments["row_util"] - 2**24).tolist() == [0, 2, 2] + [0] * (rows - 3)


@small_and_large
def test_unused_rows_keep_their_bits(remap, rows):
    minus_zero, signalling_nan, quiet_nan, denormal = 0x80000000, 0x7F800001, 0xFFC01234, 1
    bits = np.resize(np.uint32([minus_zero, signalling_nan, quiet_nan, denormal]), rows)
    arguments = one_feature([4, 4, 4, 36], bits.copy().view(np.float32))
    remap(arguments)
    bits.view(np.float32)[[4, 36]] = 3, 1
    assert arguments["row_util"].tobytes() == bits.tobytes()


def test_count_beyond_what_float32_can_step_through(remap):
    many = np.broadcast_to(np.int32(1), 2**24 + 6)
    arguments = one_feature([0], [0, 0], full_values_list=[many])
    remap(arguments)
    assert written(arguments) == ([0], [0, 2**24 + 6])


@pytest.mark.parametrize("with_full", [False, True])
@pytest.mark.parametrize("step", [1, 3, -2])
@both_widths
def test_jagged_calls_with_any_strides(remap, dtype, step, with_full):
    def strided(array):
        view = np.zeros(len(array) * abs(step), array.dtype)[::step]
        view[:] = array
        return view

    rng = np.random.default_rng(7)
    for tables, features in [(1, 3), (4, 9), (70, 150)]:
        arguments = random_call(
            rng, dtype, tables, features, [1, 19, 130, 3000], [0, 1, 7, 40, 600], with_full
        )
        expected = by_the_book(arguments)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = strided(value)
            elif isinstance(value, list):
                arguments[name] = [strided(item) for item in value]
        remap(arguments)
        assert written(arguments) == expected


def check_large_calls():
    rng = np.random.default_rng(3)
    for tables, update in [(2, True), (9, True), (2, False)]:
        arguments = random_call(rng, np.int64, tables, 24, [50, 9000, 40_000], [900, 9000], False)
        arguments["update_util"] = update
        expected = by_the_book(arguments)
        opforge.call(OP, **arguments)
        assert written(arguments) == expected


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_same_bits_at_any_thread_count(threads):
    program = f"import runpy; runpy.run_path({__file__!r})['check_large_calls']()"
    environment = os.environ | {"OPFORGE_THREADS": str(threads)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_reads_and_writes_only_the_used_rows_of_a_huge_table(remap):
    rows, used = 100_000_000, [0, 54_321_987, 99_999_999]
    address, util = np.zeros(rows, np.int64), np.zeros(rows, np.float32)
    address[used] = 7, 8, 9
    values = [used[2], used[1], used[0], used[2]]
    arguments = one_feature(values, util, address_lookup=address, dtype=np.int32)
    remap(call(np.int32))  # compiles and imports

    # Any pass over a table, or over scratch of its size, would fault at least once per huge page.
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    remap(arguments)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    assert faults < util.nbytes / 2**21 / 2
    assert arguments["values"].tolist() == [9, 8, 7, 9]
    assert util[used].tolist() == [1, 1, 2]


REFUSALS = {
    "index past its table": ({"values": [2, 0, 3, 3, 1, 3, 3]}, "values holds 3 in feature 0"),
    "last index past its table": ({"values": [2, 0, 2, 3, 1, 3, 4]}, "values holds 4 in feature 1"),
    "negative index": ({"values": [2, 0, 2, 3, -1, 3, 3]}, "values holds -1"),
    "table without rows": ({"buffer_offsets": [0, 3, 3]}, "has 0 rows"),
    "no such table": ({"buffer_idx": [0, 2]}, r"buffer_idx\[1\] is 2"),
    "negative table": ({"buffer_idx": [0, -1]}, r"buffer_idx\[1\] is -1"),
    "overlap": ({"feature_offsets": [0, 2]}, "overlap"),
    "overlap out of order": ({"feature_lengths": [1, 4], "feature_offsets": [1, 0]}, "overlap"),
    "slice past the end": ({"feature_offsets": [0, 4]}, r"feature_offsets\[1\] is 4"),
    "slice before the start": ({"feature_offsets": [-1, 3]}, r"feature_offsets\[0\] is -1"),
    "negative length": ({"feature_lengths": [3, -1]}, r"feature_lengths\[1\] is -1"),
    "end overflows": ({"feature_lengths": [3, 2**63 - 1]}, "values has 7 elements"),
    "offsets fall": ({"buffer_offsets": [4, 3, 7]}, "must not fall"),
    "offsets past the end": ({"buffer_offsets": [0, 3, 8]}, "buffer_offsets holds 8"),
    "negative offset": ({"buffer_offsets": [-1, 3, 7]}, "buffer_offsets holds -1"),
    "address too high": ({"address_lookup": [0] * 6 + [2**31]}, "does not fit"),
    "address too low": ({"address_lookup": [0] * 6 + [-(2**31) - 1]}, "does not fit"),
    "too few full values": ({"full_values_list": [np.int64([0])]}, "full_values_list has 1"),
    "full value past its table": (
        {"full_values_list": [np.int64([0]), np.int32([4])]},
        r"full_values_list\[1\] holds 4",
    ),
    "full values of floats": (
        {"full_values_list": [np.int64([0]), np.float32([0])]},
        r"full_values_list\[1\]",
    ),
    "int64 buffer_idx": ({"buffer_idx": np.int64([0, 1])}, "buffer_idx"),
    "int32 addresses": ({"address_lookup": np.zeros(7, np.int32)}, "address_lookup"),
    "int16 values": ({"values": np.zeros(7, np.int16)}, "values"),
    "float64 row_util": ({"row_util": np.zeros(7)}, "row_util"),
    "short row_util": ({"row_util": [0] * 6}, "row_util"),
    "short feature_offsets": ({"feature_offsets": [0]}, "feature_offsets"),
    "2-D values": ({"values": np.zeros((7, 1), np.int32)}, "values"),
}


@pytest.mark.parametrize(("changes", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refuses_with_nothing_written(remap, changes, message):
    arguments = call(np.int32, **changes)
    before = written(arguments)
    with pytest.raises(opforge.OpError, match=message):
        remap(arguments)
    assert written(arguments) == before


@pytest.mark.parametrize("seed", range(4))
def test_thousands_of_features_out_of_order(remap, seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(2500)
    features = {"buffer_idx": [0] * 2500, "feature_offsets": list(2 * order), "values": [1] * 5000}
    lengths = [2] * 2500
    assert (remap(call(feature_lengths=lengths, **features)) == 11).all()
    too_long = rng.choice(np.flatnonzero(order < 2499), 2)
    for feature in too_long:
        lengths[feature] = 3
    with pytest.raises(
        opforge.OpError, match=rf"overlap, at values\[{2 * min(order[too_long]) + 2}]"
    ):
        remap(call(feature_lengths=lengths, **features))


@pytest.mark.parametrize("uses", [2**16 - 1, 2**16])
def test_a_count_does_not_wrap_where_the_counters_widen(uses):
    usage, values = np.zeros(41, np.float32), np.full(uses, 7)
    lists = np.zeros(1, np.int32), np.array([uses]), np.array([0])
    table = np.arange(41), usage, np.array([0, 41])
    opforge.call("remap_indices_update_utils", 0, *lists, values, *table)
    assert usage.tolist() == [uses * (row == 7) for row in range(41)]
