"""No test here asserts how long anything takes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from opforge.generator.errors import BadInput, Unsupported
from opforge.runner.bench import measure as measuring
from opforge.runner.bench.call import Call
from opforge.runner.bench.figures import Measurement, Row
from opforge.runner.bench.library import Library, Setup
from opforge.runner.bench.process import Worker, worker_environment
from opforge.runner.bench.worker import Crash, Timer
from opforge.runner.bench.workloads import Item, Workload, load_workload
from opforge.runner.catalog import load_catalog
from opforge.runner.checking.draw import draw_valid

CATALOG = load_catalog()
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
    worker._process.kill()
    with pytest.raises(Crash, match="died"):
        worker.start()
    assert worker.start() == np.__version__  # in a new process
    worker.close()


def test_peers_make_the_same_calls(torch):
    ops = CATALOG.select([])
    items = tuple(Item(op, draw_valid(op, np.random.default_rng(0), plain=True)) for op in ops)
    done = measuring.measure(
        Workload("all", items), Setup(1, "reference"), ["torch", "numpy"], turns=1
    )
    assert (done.failures, done.missing_peers) == ([], {})
    assert {reason for row in done.rows for reason in row.skipped.values()} == {"no such op"}
    without_torch = [row.call.split()[0] for row in done.rows if "torch" not in row.seconds]
    assert without_torch == ["remap_indices_update_utils"]


def test_a_workload_is_reported_for_each_thread_count(workload):
    path = workload(
        line("aten::mul.Tensor", tensor(100, 100), tensor(100), count=4),
        line("aten::gelu", tensor(8)),
    )
    done = bench(path, "--against", "numpy", "--threads", "1,2", "--json")
    one, two = json.loads(done.stdout)["measurements"]
    assert (done.returncode, one["threads"], two["threads"]) == (0, 1, 2)
    product, gelu = one["rows"]
    assert product["checked"] and gelu["skipped"] == {"numpy": "no such op"}
    ratio = product["seconds"]["numpy"] / product["seconds"]["opforge"]
    assert one["summaries"]["numpy"]["model_ratio"] == pytest.approx(ratio)


def test_a_missing_peer_is_named_and_skipped(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not here')")
    done = bench("sum.dim_IntList", "4x5", "-1", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0
    assert "skipped torch: it cannot be imported" in done.stdout
    assert "sum.dim_IntList 4x5 [-1]" in done.stdout


@pytest.mark.parametrize(("factor", "status"), [(2, 0), (2.01, 1)])
def test_only_a_right_result_is_timed(registry, factor, status):
    done = bench("twice", "64", "--registry", registry(factor), "--against", "none", "--json")
    (measurement,) = json.loads(done.stdout)["measurements"]
    assert done.returncode == len(measurement["failures"]) == status
    assert bool(measurement["rows"][0]["seconds"]) == (status == 0)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["remap", "--against", "troch"], "did you mean 'torch'"),
        (["remap", "--threads", "1,0"], "--threads"),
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
