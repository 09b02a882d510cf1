"""`opforge bench` beside ONNX Runtime, OpenVINO and XNNPACK. No test asserts how long anything
takes."""

import collections
import json
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from small_models import module_of
from test_quantized_models import by_pt2e, network, quantized, saved

import opforge
from opforge.checker.bench.engines import converted, runtimes
from opforge.checker.bench.engines.yardstick import Yardstick, relative_error
from opforge.checker.bench.library import Setup
from opforge.checker.bench.subject import Subject
from opforge.cli.main import main
from opforge.core.system import requirements

ALL = "onnxruntime,openvino,xnnpack"


def test_the_yardstick_passes_other_roundings_and_no_wrong_result():
    exact, *noise = np.random.default_rng(0).standard_normal((3, 1000))
    mask = np.where(np.arange(1000) % 2, -1e30, 0)
    for shift in (0, mask):
        yardstick = Yardstick([exact + 0.005 * noise[0] + shift], [exact + shift])
        assert yardstick.judge([exact + 0.005 * noise[1] + shift]).ok
        for wrong in (exact + 0.02 * noise[1], 0.9 * exact, np.where(exact > 2, np.nan, exact)):
            assert yardstick.judge([wrong + shift]).failed
    assert yardstick.judge([exact[:-1]]).failed
    assert Yardstick([exact + 0.2 * noise[0]], [exact]).judge([0.9 * exact]).doubt
    assert relative_error(np.array([1, 2, 3, 10**9]), np.array([1, 2, 3, 10**9 + 1])) == 0.5


def test_an_engine_that_is_named_must_be_installed(monkeypatch, capsys):
    found = requirements.installed_version
    monkeypatch.setattr(requirements, "installed_version", lambda p: p != "onnx" and found(p))
    assert main(["bench", "absent.pt2", "--against", "torch,openvino"]) == 3
    said = " ".join(capsys.readouterr().err.split())
    assert "cannot time openvino" in said and "pip install 'opforge[openvino]'" in said


@pytest.mark.parametrize("subject", [["neg", "4"], ["block.ops"]])
def test_an_engine_takes_only_a_model(subject, capsys):
    assert main(["bench", *subject, "--against", "onnxruntime"]) == 2
    assert "only a whole .pt2 model" in capsys.readouterr().err


@pytest.mark.usefixtures("engines")
def test_openvinos_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit(7)")
    start = f"import {runtimes.__name__} as r; r.OpenVino(r.Setup(1))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for code, status in ((start, 0), ("import openvino", 7)):
        assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == status


@pytest.fixture
def converter(engines, decomposed_here, monkeypatch):
    """Conversions are made in this process, which has already imported PyTorch."""
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    from opforge.checker.bench.engines import converter

    def ask(request, *args):
        made.append(args[0])
        converter.convert(*args)

    made = []
    monkeypatch.setattr(converted.Converted, "_worker", SimpleNamespace(ask=ask))
    return made


def convolutional(torch):
    """With the paddings and clamps that keep an engine from fusing the steps as they stand."""

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.relu(x + self.block(x)))

    nn = torch.nn
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(inplace=True))
    block = [nn.Conv2d(16, 16, 1), nn.Hardtanh(0, 0.5), nn.ZeroPad2d((0, 2, 1, 1))]
    block = nn.Sequential(*block, nn.Conv2d(16, 16, 3, groups=16))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 64))
    return module_of(torch, forward, stem=stem, block=block, head=head).eval()


def exported(torch, recipe, path):
    x = torch.randn(2, 3, 8, 64, generator=torch.Generator().manual_seed(1))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if recipe == "convolutional":
            module = by_pt2e(torch, x, False, convolutional(torch))
        elif recipe in ("float32", "bfloat16"):
            module, x = (each.to(getattr(torch, recipe)) for each in (network(torch), x))
        else:
            module = quantized(torch, recipe, x)
        return saved(torch, module, x, path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "in_onnxruntime", "in_openvino"),
    [
        ("convolutional", {"QLinearConv": 3, "QLinearAdd": 1, "QGemm": 1}, {"u8": 4}),
        ("static", {"QGemm": 2}, {"u8": 2}),
        ("dynamic", {"DynamicQuantizeMatMul": 2}, {"u8": 2}),
        ("8da4w", {"MatMulNBits": 2}, {"u4": 2}),
    ],
)
def test_the_onnx_engines_multiply_in_integers(
    recipe, in_onnxruntime, in_openvino, converter, torch, tmp_path
):
    import onnx

    subject = Subject(exported(torch, recipe, tmp_path / "m.pt2"), 0, {}, frozenset())
    subject.inputs.update(subject.model(None).examples())
    cached = converted.Converted(subject, None)
    folder, yardstick = cached.folder("onnx"), Yardstick.saved_in(cached.folder("eager"))
    first, second = runtimes.OnnxRuntime(Setup(1)), runtimes.OpenVino(Setup(1))
    for engine in (first, second):
        results = engine.bind(folder, [*subject.inputs.values()], [], "float32")()
        assert yardstick.judge(results).ok

    options = first.options()
    options.optimized_model_filepath = path = str(tmp_path / "optimized.onnx")
    sys.modules["onnxruntime"].InferenceSession(folder / "model.onnx", options)
    ops = collections.Counter(
        n.op_type for n in onnx.load(path, load_external_data=False).graph.node
    )
    assert ops.items() >= in_onnxruntime.items() and not {"Conv", "Gemm", "MatMul", "Pad"} & {*ops}
    layers = [
        op.get_rt_info() for op in second.compiled(folder, "float32").get_runtime_model().get_ops()
    ]
    products = (
        x for x in layers if x["layerType"].astype(str) in ("Convolution", "FullyConnected")
    )
    assert collections.Counter(x["runtimePrecision"].astype(str) for x in products) == in_openvino


@pytest.mark.slow
def test_a_quantized_model_is_converted_once_and_timed_in_every_engine(
    converter, torch, tmp_path, capsys
):
    path = exported(torch, "dynamic", tmp_path / "m.pt2")
    (measured,) = opforge.bench(path, against=ALL, threads=1, turns=1).as_dict()["measurements"]
    assert not measured["skipped"] and not measured["failures"]
    ours, *peers = measured["libraries"].values()
    assert all(each["checked"].startswith(("agrees", "as accurate")) for each in (ours, *peers))
    assert len(peers) == 3 and measured["ratio"] == min(each["ratio"] for each in peers)
    assert measured["libraries"][measured["fastest_peer"]]["ratio"] == measured["ratio"]
    converter.clear()
    assert main(["bench", str(path), "--against", "openvino,xnnpack", "--turns", "1"]) == 0
    assert "against the fastest peer" in capsys.readouterr().out and not converter


@pytest.mark.slow
def test_an_engine_that_lacks_the_precision_or_is_wrong_is_skipped(
    converter, torch, tmp_path, monkeypatch, capsys
):
    def measured(recipe, against):
        path = str(exported(torch, recipe, tmp_path / f"{recipe}.pt2"))
        assert main(["bench", path, "--against", against, "--turns", "1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["measurements"][0]

    halves = measured("bfloat16", "onnxruntime,openvino")
    assert "does not compute in bfloat16" in halves["skipped"]["onnxruntime"]
    is_native = "bfloat16" in runtimes.OpenVino(Setup(1)).precisions()
    assert ("openvino" in halves["libraries"]) == is_native

    def folder(self, conversion):
        """The engine gets the bfloat16 weights of a float32 model."""
        other = Subject(tmp_path / "bfloat16.pt2", 0, self._subject.inputs, frozenset())
        return right(converted.Converted(other, None) if conversion == "onnx" else self, conversion)

    right = converted.Converted.folder
    monkeypatch.setattr(converted.Converted, "folder", folder)
    floats = measured("float32", "onnxruntime")
    assert "wrong result" in floats["skipped"]["onnxruntime"] and floats["fastest_peer"] is None
