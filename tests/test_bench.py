"""No test here asserts how long anything takes."""

import csv
import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import opforge
from opforge.checker.adapters.call import Call
from opforge.checker.bench import measure as measuring
from opforge.checker.bench.baseline import read_baseline
from opforge.checker.bench.figures import FASTEST, Measurement, Row
from opforge.checker.bench.library import Library, Setup
from opforge.checker.bench.limits import Limits
from opforge.checker.bench.process import Crash, Worker, worker_environment
from opforge.checker.bench.work import Work, work_of
from opforge.checker.bench.worker import Timer
from opforge.checker.bench.workloads import Item, Workload, load_workload
from opforge.checker.cases.valid import generate_valid
from opforge.core.errors import BadInput, Unsupported

CATALOG = opforge.load()
REGISTRY = """\
ops:
  acme::twice:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * {factor}
    reference: refs.py:twice
"""


def tensor(*shape, dtype="float32"):
    return {"dtype": dtype, "shape": shape}


def line(op, *args, count=1):
    return json.dumps({"op": op, "args": args, "kwargs": {}, "count": count})


def bench(*words, **environment):
    command = [sys.executable, "-m", "opforge", "bench", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def workload(tmp_path):
    def write(*lines):
        path = tmp_path / "model.jsonl"
        path.write_text("\n".join(lines))
        return str(path)

    return write


@pytest.fixture
def registry(tmp_path):
    def write(factor):
        (tmp_path / "refs.py").write_text("def twice(x):\n    return x + x\n")
        (tmp_path / "ops.yaml").write_text(REGISTRY.format(factor=factor))
        return tmp_path / "ops.yaml"

    return write


def test_summary_follows_the_method():
    rows = [
        Row("mm", 3, 10_000, False, seconds={"opforge": 1, "torch": 8}),
        Row("small", 1, 9_999, False, seconds={"opforge": 7, "torch": 1}),
        Row("view", 100, 50_000, True, seconds={"opforge": 2, "torch": 1}),
        Row("ours alone", 5, 50_000, False, seconds={"opforge": 9}),
    ]
    summary = Measurement("model", "cpu", 1, rows=rows).summary("torch")
    assert (summary.calls, summary.large_calls) == (3, 2)
    assert summary.model_ratio == (3 * 8 + 1) / (3 * 1 + 7)
    assert summary.geometric_mean == pytest.approx(2)
    assert (summary.worst_ratio, summary.worst_call) == (0.5, "view")


def test_inputs_are_those_that_a_model_would_have():
    items = [
        *load_workload(CATALOG, "mobilenet_v2").items,
        *load_workload(CATALOG, "minilm_l6").items,
    ]
    by_op = {item.op.schema.short_name: item for item in reversed(items)}
    assert by_op["_native_batch_norm_legit_no_training"].arguments["running_var"].min() >= 0
    assert by_op["embedding"].arguments["indices"].max() > 20_000
    assert by_op["permute_copy"].is_view and not by_op["clone"].is_view
    assert by_op["where.self"].elements == 128 * 128


def test_each_entry_of_an_index_list_is_drawn_within_its_own_dim(workload):
    indices = [tensor(1, 1, dtype="int64"), tensor(1, 200, dtype="int64")]
    path = workload(line("aten::index.Tensor", tensor(1, 4), indices))
    rows, columns = load_workload(CATALOG, str(path)).items[0].arguments["indices"]
    assert (set(rows.flat), set(columns.flat)) == ({0}, {0, 1, 2, 3})


def test_remap_workload_is_zipf_distributed():
    (item,) = load_workload(CATALOG, "remap").items
    values, lengths = item.arguments["values"], item.arguments["feature_lengths"]
    assert (values.size, lengths.size, item.arguments["row_util"].size) == (10**6, 26, 26 * 10**5)
    uses = np.sort(np.bincount(values[: lengths[0]]))[::-1]
    assert uses[0] / uses[[1, 3]] == pytest.approx([2, 4], rel=0.15)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"op": "aten::tanh", "ar', "not JSON"),
        ("[1]", "must be an object"),
        ('{"op": "aten::tanh"}', '"args" must be a list'),
        (line("aten::tanh", tensor(2), count=0), '"count" must be a positive'),
        (line("aten::tanh", tensor(2, dtype="float7")), "no known dtype"),
        (line("aten::tanh", tensor(-2)), "0 or more"),
        (line("aten::tanh", tensor(2**30, 2**30)), "memory"),
        (line("aten::tanh", {**tensor(2), "range": [1, 1]}), "range"),
        (line("aten::neg", {**tensor(2, dtype="int8"), "range": [0, 999]}), "within int8"),
        (line("aten::mm", tensor(2, 3), tensor(4, 5)), "mat2"),
    ],
)
def test_a_damaged_line_is_named(workload, text, cause):
    with pytest.raises(BadInput, match=f"model.jsonl:2: .*{cause}"):
        load_workload(CATALOG, workload(line("aten::tanh", tensor(2)), text))


def test_ops_that_we_lack_are_listed(workload):
    path = workload(line("acme::b"), line("aten::tanh", tensor(2)), line("acme::a"))
    with pytest.raises(Unsupported, match="lacks: acme::a, acme::b"):
        load_workload(CATALOG, path)
    assert bench(path).returncode == 3


def test_written_arguments_are_restored_before_each_run():
    seen = []

    class Incrementing(Library):
        def spellings(self, call):
            (x,) = call.args
            return [lambda: seen.append(x.item()) or np.add(x, 1, out=x)]

    timer = Timer(Incrementing(), Call("increment", (np.array([5]),), {}, written=(0,)))
    assert timer.results() == [6]
    timer.fastest(0)
    assert len(seen) > 2 and set(seen) == {5}


def test_workers_get_the_thread_count_and_no_slowing_settings(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Prescott")
    environment = worker_environment(Setup(3))
    assert "OPENBLAS_CORETYPE" not in environment
    assert environment["OPFORGE_THREADS"] == environment["OPENBLAS_NUM_THREADS"] == "3"


def test_a_dead_worker_is_a_crash():
    worker = Worker("numpy", Setup(1))
    os.kill(worker._process.pid, signal.SIGKILL)
    with pytest.raises(Crash, match="crashed with SIGKILL"):
        worker.start()
    assert worker.start() == np.__version__  # in a new process
    worker.close()


@pytest.mark.slow
def test_peers_make_the_same_calls(torch):
    ops = CATALOG.select([])
    items = tuple(Item(op, generate_valid(op, np.random.default_rng(0), plain=True)) for op in ops)
    done = measuring.measure(
        Workload("all", items), Setup(1, "reference"), ["torch", "numpy"], turns=1
    )
    assert (done.failures, done.missing_peers) == ([], {})
    # PyTorch's incomplete gamma functions have too few digits to pass, so they may not be timed.
    rows = [row for row in done.rows if not row.call.startswith("igamma")]
    reasons = {reason for row in rows for reason in row.skipped.values()}
    assert reasons <= {"no such op", "only a pointwise convolution is a product"}
    without_torch = [row.call.split()[0] for row in rows if "torch" not in row.seconds]
    only_ours = {"remap_indices_update_utils", "_copy_segments_", "_attend_in_place"}
    only_ours |= {
        "_cdist_by_rows",
        "_fft_parts",
        "_reduce_segments",
        "_scatter_combine",
        "_trigamma",
    }
    only_ours |= {"update_cache.tensor", "custom_sdpa.tensor", "_attend_in_place.tensor"}
    assert set(without_torch) == only_ours


def test_a_workload_is_reported_for_each_thread_count(workload):
    path = workload(
        line("aten::mul.Tensor", tensor(100, 100), tensor(100), count=4),
        line("aten::gelu", tensor(8)),
    )
    done = bench(path, "--against", "numpy", "--threads", "1,2", "--turns", 2, "--json")
    one, two = json.loads(done.stdout)["measurements"]
    assert (done.returncode, one["threads"], two["threads"]) == (0, 1, 2)
    product, gelu = one["rows"]
    assert product["checked"] and gelu["skipped"] == {"numpy": "no such op"}
    ratio = product["seconds"]["numpy"] / product["seconds"]["opforge"]
    assert one["summaries"]["numpy"]["model_ratio"] == pytest.approx(ratio)


def test_a_missing_peer_is_named_and_skipped(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not here')")
    done = bench("sum.dim_IntList", "4x5", "-1", "--turns", 1, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0
    assert "skipped torch: it cannot be imported" in done.stdout
    assert "sum.dim_IntList 4x5 [-1]" in done.stdout


@pytest.mark.parametrize(("factor", "status"), [(2, 0), (2.01, 1)])
def test_only_a_right_result_is_timed(registry, factor, status):
    done = bench(
        "twice", "64", "--registry", registry(factor), "--against", "none", "--turns", 1, "--json"
    )
    (measurement,) = json.loads(done.stdout)["measurements"]
    assert done.returncode == len(measurement["failures"]) == status
    assert bool(measurement["rows"][0]["seconds"]) == (status == 0)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["remap", "--against", "troch"], "did you mean 'torch'"),
        (["remap", "--threads", "1,0"], "--threads"),
        (["resnet18", "--op", "gelu"], "no call in resnet18"),
        (["neg", "4", "--csv", "absent/times.csv"], "there is no folder"),
        (["neg", "4", "--impl", "absent.py:neg"], "no file"),
        (["remap", "2x3"], "takes no arguments"),
        (["mobilenet_v3"], "did you mean 'mobilenet_v2'"),
        (["absent.jsonl"], "cannot read absent.jsonl"),
        (["mm", "2x3", "4x5"], "mat2"),
    ],
)
def test_command_refuses_bad_input(words, cause):
    done = bench(*words)
    assert done.returncode == 2
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_the_catalogue_suite_has_every_op_once():
    names = [item.op.schema.name for item in load_workload(CATALOG, "catalogue").items]
    assert sorted(names) == sorted(CATALOG.names)


def test_a_filter_keeps_each_calls_data():
    (alone,) = load_workload(CATALOG, "catalogue", ops={"aten::log"}).items
    _, among = load_workload(CATALOG, "catalogue", ops={"aten::log", "aten::exp"}).items
    assert np.array_equal(alone.arguments["self"], among.arguments["self"])
    assert alone.arguments["self"].min() > 0  # by its range


def test_spread_and_the_fastest_peer():
    row = Row("mm", 1, 1, False, seconds={"torch": 8, "numpy": 6})
    for seconds in (9, 2, 3):
        row.add_turn("opforge", seconds)
    assert (row.spread("opforge"), row.ratio(FASTEST)) == (0.5, 3)


@pytest.mark.parametrize(
    ("text", "read", "written", "flops"),
    [
        (line("add.Tensor", tensor(5, 3), tensor(3)), 72, 60, 0),
        (line("full_like", tensor(5), 1.0), 0, 20, 0),
        (line("slice_copy.Tensor", tensor(100), 0, 0, 5), 20, 20, 0),
        (line("expand_copy", tensor(5), [3, 5]), 20, 60, 0),
        (line("embedding", tensor(100, 4), tensor(2, dtype="int64")), 48, 32, 0),
        (line("bmm", tensor(2, 3, 4), tensor(2, 4, 5)), 256, 120, 240),
        (
            line(
                "convolution", tensor(1, 4, 5), tensor(6, 2, 3), None, [1], [0], [1], False, [0], 2
            ),
            *(224, 72, 216),
        ),
    ],
)
def test_work_counts_what_must_be_touched(workload, text, read, written, flops):
    (item,) = load_workload(CATALOG, workload(text)).items
    assert work_of(item) == Work(read, written, flops)


def test_the_slower_of_arithmetic_and_memory_is_the_limit():
    limits = Limits(1e6, {"copy": {2**16: 1e5}, "read": {2**16: 2e5}})
    assert limits.bound(Work(50_000, 50_000, 10)) == (1, False)
    assert limits.bound(Work(100_000, 0, 10)) == (0.5, False)
    assert limits.bound(Work(50_000, 50_000, 10**6, flop_bytes=8)) == (2, True)


def test_avx2_reaches_every_library():
    environment = worker_environment(Setup(1, avx2=True))
    assert environment["CC"].endswith(" -mno-avx512f")
    assert environment["ATEN_CPU_CAPABILITY"] == "avx2"
    assert environment["ONEDNN_MAX_CPU_ISA"] == environment["MKL_ENABLE_INSTRUCTIONS"] == "AVX2"


def test_a_saved_report_serves_as_a_baseline(tmp_path):
    saved, table, plot = (tmp_path / name for name in ("b.json", "b.csv", "b.svg"))
    call = ("mul.Tensor", "100x100", "100", "--turns", 1, "--threads", 1)
    assert bench(*call, "--against", "none", "--save", saved).returncode == 0
    (before,) = json.loads(saved.read_text())["measurements"]
    done = bench(*call, "--against", "numpy", "--baseline", saved, "--csv", table, "--plot", plot)
    assert "baseline" in done.stdout and "GB/s" in done.stdout
    ours, theirs = csv.DictReader(table.read_text().splitlines())
    assert float(ours["baseline_seconds"]) == before["rows"][0]["seconds"]["opforge"]
    assert float(ours["gb_per_second"]) * float(ours["seconds"]) == pytest.approx(80_400e-9)
    assert float(ours["share_of_limit"]) > 0
    titles = [title.text for title in ElementTree.parse(plot).iterfind(".//{*}title")]
    assert f"mul.Tensor 100x100 100: {float(theirs['ratio']):.2f}x numpy" in titles
    other = bench("neg", "4", "--baseline", saved)
    assert other.returncode == 2 and "none of these calls" in other.stderr


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}]}]}", "", "not JSON"),
        ("opforge bench", "other", "no baseline"),
        ('"version": 1', '"version": 2', "b.json is a benchmark result of format version 2, new"),
        ('"threads": 1, ', "", '"threads" is missing'),
        ("0.5", "NaN", "the time of neg is NaN"),
        ("0.5", "0", "the time of neg is 0"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, old, new, cause):
    rows = [{"call": "neg", "seconds": {"opforge": 0.5}}]
    runs = [{"workload": "neg", "backend": "cpu", "threads": 1, "rows": rows}]
    text = json.dumps({"format": "opforge bench", "version": 1, "cpu": "", "measurements": runs})
    (path := tmp_path / "b.json").write_text(text.replace(old, new))
    with pytest.raises(BadInput, match=cause):
        read_baseline(path)


@pytest.mark.parametrize(("body", "status"), [("a + alpha * b", 0), ("a - b", 1)])
def test_the_users_function_is_timed_only_if_it_is_right(tmp_path, body, status):
    (tmp_path / "k.py").write_text(f"def add(a, b, *, alpha):\n    return {body}\n")
    impl, saved = f"{tmp_path}/k.py:add", tmp_path / "b.json"
    options = ("--against", "none", "--turns", 1, "--json", "--save", saved)
    done = bench("add", "2x4", "2x4", "--impl", impl, *options)
    (measurement,) = json.loads(done.stdout)["measurements"]
    assert done.returncode == len(measurement["failures"]) == status
    assert (impl in measurement["rows"][0]["seconds"]) == saved.exists() == (status == 0)
