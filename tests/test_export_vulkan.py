"""`opforge export --to vulkan`. Calls are run by the exported example host, in a process that has
only the manifest and the SPIR-V, and under the validation layers, which check its barriers."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import missing
from small_models import relative_error, small_model
from vulkan_setup import data

from opforge.checker.arguments.calls import read_call
from opforge.checker.verdict.verify import verify
from opforge.cli.main import main
from opforge.core.arrays import NUMPY_DTYPES
from opforge.core.graph import program_of_call
from opforge.runner.backends.base import Backend, as_result
from opforge.runner.backends.vulkan import host as vulkan
from opforge.runner.catalog import load_catalog

EXAMPLES = Path(__file__).parent.parent / "examples" / "ops.yaml"
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
SPLIT_ROWS = "rms_norm 2x40000 40000"
MAIN_CALLS = ["add.Tensor 64x256 256 alpha=2", "rms_norm 5x96 96", SPLIT_ROWS, "mm 70x33 33x65"]
# Between them, every entry of parameters.yaml and every kind of buffer.
OTHER_CALLS = [
    "t_copy f16:96x128",
    "embedding 50x8 i64:3x4",
    "scatter_add 4x6 1 i64:4x9 4x9",
    "max_pool2d_with_indices 1x2x9x9 3",
    "convolution 1x4x8x8 6x2x3x3 6 1 1 1 false 0 2",
    "masked_select i16:5x9 bool:5x9",
    "index_put_ 6x4 [i64@[0,2,-1]] 3x4",
    "cumsum i64:3x200 1",
    "_native_batch_norm_legit 2x3x5 3 3 3 @1.0,2.0,3.0 true 0.1 1e-5",
    "grid_sampler_2d 1x2x5x6 1x3x4x2 0 0 false",
    "_pdist_forward 5x7",
    "topk 2x100 3",
    "cummax 2x40 1",
    "searchsorted.Tensor 7 3x4",
    "_fft_parts 2x6x2 1 0 forward 6",
    "argmax 3x9000 1",
    "addmm 3 2x5000 5000x3",
    "randn 3,5 seed=7",
    "clamp f64:2x3x2x3x2 min=-inf max=0.5",
]


class Exported:
    def __init__(self, folder, *options, calls=()):
        words = [word for call in calls for word in ("--call", call)]
        assert main(["export", "--to", "vulkan", "-o", str(folder), *words, *options]) == 0
        self.folder = folder
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.names = dict(zip(calls, self.manifest["calls"], strict=False))

    def edited(self, folder):
        shutil.copytree(self.folder, folder)
        copy = object.__new__(Exported)
        vars(copy).update(vars(self), folder=folder, manifest=json.loads(json.dumps(self.manifest)))
        return copy

    def dispatches(self, name):
        return [c for c in self.manifest["calls"][name]["commands"] if c["kind"] == "dispatch"]

    def run(self, name, inputs):
        """Its outputs. Inputs that the call writes are changed."""
        call, folder = self.manifest["calls"][name], self.folder
        (folder / "manifest.json").write_text(json.dumps(self.manifest))
        for port, array in zip(call["inputs"], inputs, strict=True):
            array.tofile(folder / port["name"])
        files = [f"{port['name']}={port['name']}" for port in call["inputs"] + call["outputs"]]
        command = [sys.executable, "-I", "-S", "example/run.py", name, *files]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | VALIDATION, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (0, ""), done.stdout + done.stderr

        def read(port):
            flat = np.fromfile(folder / port["name"], NUMPY_DTYPES[port["dtype"]])
            strides = [step * flat.itemsize for step in port["strides"]]
            return np.lib.stride_tricks.as_strided(flat, port["shape"], strides).copy()

        for port, array in zip(call["inputs"], inputs, strict=True):
            if port["written"]:
                array[...] = read(port)
        return [read(port) for port in call["outputs"]]

    def check(self, name, call, registry=EXAMPLES):
        """Against the reference, with the tolerances of `opforge check`."""
        exported = self

        class Host(Backend):
            def run(self, op, arguments):
                return as_result(
                    op, arguments, exported.run(name, program_of_call(op, arguments)[1])
                )

        op_name, *words = shlex.split(call)
        verdict = verify(*read_call(load_catalog(registry), op_name, words, 0), Host("vulkan"))
        assert verdict.comparison.ok, verdict.comparison.problem

    def resize(self, name, /, **shapes):
        """Of a float32 call with one dispatch, which is returned."""
        call, (dispatch,) = self.manifest["calls"][name], self.dispatches(name)
        for port in call["inputs"] + call["outputs"]:
            array = np.empty(shapes[port["name"]], np.uint8)
            port.update(shape=array.shape, strides=array.strides)
            call["buffers"][port["buffer"]]["bytes"] = -(-array.size // 4) * 16
        for binding in dispatch["bindings"]:
            binding["range"] = call["buffers"][binding["buffer"]]["bytes"]
        return dispatch


@pytest.fixture(scope="module")
def compiler(require_tool):
    return require_tool("glslangValidator")


@pytest.fixture(scope="module")
def device(require_tool):
    require_tool("cc")
    status = vulkan.status()
    if status.missing or not status.validation_layers:
        missing("Vulkan with the validation layers")
    if subprocess.run(
        ["cc", "-E", "-"], input=b"#include <vulkan/vulkan.h>", capture_output=True
    ).returncode:
        missing("vulkan.h")


@pytest.fixture(scope="module")
def exported(compiler, tmp_path_factory):
    def no_device(*_):
        raise AssertionError("an export must not open a device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vulkan.Device, "__init__", no_device)
        folder = tmp_path_factory.mktemp("vulkan")
        return Exported(folder, "--registry", str(EXAMPLES), calls=MAIN_CALLS)


def assert_consistent(exported, validator):
    """The SPIR-V is valid, and the named fields and the rules give the recorded numbers."""
    for module in (exported.folder / "spirv").iterdir():
        subprocess.run([validator, "--target-env", "vulkan1.1", module], check=True)
    host, manifest = runpy.run_path(exported.folder / "example/run.py"), exported.manifest
    for dispatch in (each for name in manifest["calls"] for each in exported.dispatches(name)):
        layout, values = manifest["layouts"][dispatch["layout"]], dispatch["values"]
        block = host["parameter_block"](layout, values)
        assert np.frombuffer(block, "<u4").tolist() == dispatch["words"]
        pipeline = manifest["pipelines"][dispatch["pipeline"]]
        assert host["workgroups"](layout, pipeline, values) == dispatch["groups"]
        assert all(binding["offset"] % 256 == 0 for binding in dispatch["bindings"])


def test_the_modules_are_valid_and_need_no_optional_feature(exported, require_tool):
    assert_consistent(exported, require_tool("spirv-val"))
    needs = exported.manifest["requires"]
    assert (needs["features"], needs["extensions"], needs["limits"]) == ([], [], {})


def test_a_source_compiles_by_itself_to_its_module(exported, compiler, tmp_path):
    pipeline = exported.manifest["pipelines"]["acme_rms_norm.float32"]
    shutil.copy(exported.folder / pipeline["glsl"], tmp_path / "alone.comp")
    command = [compiler, "--quiet", "--target-env", "vulkan1.1", "alone.comp", "-o", "alone.spv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = (exported.folder / pipeline["spirv"]).read_bytes()
    assert (tmp_path / "alone.spv").read_bytes() == expected


@pytest.mark.parametrize("call", [MAIN_CALLS[0], SPLIT_ROWS, MAIN_CALLS[3]])
def test_a_call_runs_from_the_manifest(exported, device, call):
    exported.check(exported.names[call], call)


def test_validation_would_notice_a_missing_barrier(exported, device, tmp_path):
    copy, name = exported.edited(tmp_path / "copy"), exported.names[SPLIT_ROWS]
    call = copy.manifest["calls"][name]
    assert [command["kind"] for command in call["commands"]] == ["dispatch", "barrier", "dispatch"]
    call["commands"] = copy.dispatches(name)
    with pytest.raises(AssertionError, match="SYNC-HAZARD"):
        copy.run(name, [data(2, 40000), data(40000)])


@pytest.mark.slow
def test_other_shapes_run_as_the_readme_says(exported, device, tmp_path):
    copy = exported.edited(tmp_path / "copy")
    dispatch = copy.resize("aten_add_Tensor", self=(3, 7, 11), other=(7, 1), out=(3, 7, 11))
    dispatch["pipeline"] = copy.manifest["pipelines"][dispatch["pipeline"]]["any_shape"]
    dense = [1, 11, 77]
    dispatch["values"].update(count=231, volume=231, extents=[11, 7, 3], v_alpha=-0.5)
    dispatch["values"].update(out_strides=dense, self_strides=dense, other_strides=[0, 1, 0])
    copy.check("aten_add_Tensor", "add.Tensor 3x7x11 7x1 alpha=-0.5")

    values = copy.resize("acme_rms_norm", x=(37, 501), weight=501, out=(37, 501))["values"]
    values.update(rows_count=37, rows_volume=37, rows_extents=[37, 1, 1])
    values.update(rows_out_strides=[501, 0, 0], rows_x_strides=[501, 0, 0])
    values.update(along_count=501, along_volume=501, along_extents=[501, 1, 1])
    values.update(part_length=501, v_COUNT=501)
    copy.check("acme_rms_norm", "rms_norm 37x501 501")

    values = copy.resize("aten_mm", self=(9, 200), mat2=(200, 131), out=(9, 131))["values"]
    values.update(size=[131, 9, 1], depth=200, part_depth=208, out_strides=[1, 131, 0])
    values.update(left_strides=[1, 200, 0], right_strides=[131, 1, 0])
    copy.check("aten_mm", "mm 9x200 200x131")


@pytest.mark.slow
def test_every_kind_of_shader_is_described_and_runs(compiler, device, require_tool, tmp_path):
    exported = Exported(tmp_path, calls=OTHER_CALLS)
    assert_consistent(exported, require_tool("spirv-val"))
    for call, name in exported.names.items():
        exported.check(name, call)
    checks = {name: call["host_checks"] for name, call in exported.manifest["calls"].items()}
    assert [(c["tensor"], c["range"]) for c in checks["aten_embedding"]] == [("indices", [0, 49])]
    (count,) = [c["value"] for c in checks["aten_masked_select"] if c["kind"] == "nonzeros"]
    assert exported.manifest["calls"]["aten_masked_select"]["outputs"][0]["shape"] == [count]
    assert exported.manifest["requires"]["features"] == []
    assert exported.manifest["requires"]["limits"] == {}


@pytest.mark.slow
def test_loop_nests_run_from_the_manifest(compiler, device, require_tool, tmp_path):
    calls = [
        "embedding_bag 5x4 i32@0,2,4 i32@0,1,3",
        "add_rms_norm 2x600 2x600 600",
        "int4_linear 40x64 u8:48x32 48x2",
        "update_cache_ f16:2x5x3 f16:2x3x3 i32@4,1,4",
        "linear_recurrence 2x40000 2x40000",
    ]
    registry = EXAMPLES.with_name("kernels.yaml")
    exported = Exported(tmp_path, "--registry", str(registry), calls=calls)
    assert_consistent(exported, require_tool("spirv-val"))
    for call, name in exported.names.items():
        exported.check(name, call, registry)
    assert exported.manifest["requires"]["features"] == []
    checks = exported.manifest["calls"]["acme_embedding_bag"]["host_checks"]
    assert [(c["kind"], c.get("range")) for c in checks] == [("range", [0, 4]), ("rules", None)]


@pytest.mark.slow
def test_tuned_shaders_name_the_features_that_they_use(compiler, device, tmp_path):
    call = "gelu f16:3x5"
    exported = Exported(tmp_path, "--tuned", calls=[call])
    assert "storageBuffer16BitAccess" in exported.manifest["requires"]["features"]
    exported.check("aten_gelu", call)


@pytest.mark.slow
def test_a_model_runs_from_the_manifest(torch, compiler, device, tmp_path_factory, tmp_path):
    model = small_model(torch, tmp_path_factory, "transformer")
    exported = Exported(tmp_path, "--for", str(model.path))
    ((name, call),) = exported.manifest["calls"].items()
    (result,) = exported.run(name, [model.input])
    assert relative_error(result, model.expected) < 1e-4
    scratch = [each for each in call["buffers"].values() if each["role"] == "scratch"]
    assert len(scratch) < len(call["steps"]) / 4


def test_a_program_says_what_its_host_must_check(compiler, tmp_path):
    (tmp_path / "p.ops").write_text(
        "def main(x: f32[9, 2], i: i32[4], n: i32[4]):\n"
        "    j = floor_divide(i, n)\n"
        "    return index_select(x, 0, j)\n"
    )
    exported = Exported(tmp_path / "out", "--for", str(tmp_path / "p.ops"))
    division, index = exported.manifest["calls"]["main"]["host_checks"]
    assert (division["kind"], division["step"]) == ("rules", 0)
    assert index["text"] == "Every value of j, which an earlier step computes, must be from 0 to 8."


def test_each_op_and_dtype_gets_a_sample_call(compiler, tmp_path, capsys):
    ops = ["--registry", str(EXAMPLES), "--ops", "rms_norm,mm,remap_indices_update_utils"]
    manifest = Exported(tmp_path, *ops, "--dtypes", "f32,bf16", "--namespace", "my").manifest
    calls = manifest["calls"]
    assert set(calls) == {
        f"my_{op}.{d}" for op in ("mm", "rms_norm") for d in ("float32", "bfloat16")
    }
    inputs = calls["my_rms_norm.bfloat16"]["inputs"]
    assert [(t["dtype"], t["shape"]) for t in inputs] == [
        ("bfloat16", [128, 768]),
        ("bfloat16", [768]),
    ]
    out, err = capsys.readouterr()
    assert "Exported 2 ops" in out and "left out my::remap_indices_update_utils" in err


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--call", "mm 2x3 4x5"], 2, "mm: "),
        (["--call", ""], 2, "must be an op and its arguments"),
        (["--call", "abs 3", "--to", "c"], 2, "--call is for --to vulkan"),
        (["--call", "zeros 20000,20000"], 3, "Vulkan guarantees only 1073741824"),
        (["--ops", "remap_indices_update_utils"], 3, "made anew from the values of each call"),
    ],
)
def test_what_cannot_be_exported_is_refused(compiler, tmp_path, capsys, words, status, message):
    assert main(["export", "--to", "vulkan", "-o", str(tmp_path / "out"), *words]) == status
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
