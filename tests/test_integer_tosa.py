"""Statically quantized programs as TOSA's integer ops, and the verdict on them."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from lowerings import by_vela, installed, ops_of, program

import opforge
from opforge.checker.verdict.model.fixed_point import compare_run
from opforge.checker.verdict.model.results import effects
from opforge.cli.main import main
from opforge.runner.backends import get_backend, mlir
from opforge.runner.backends.mlir.tools import TOOLS, flatbuffer
from opforge.runner.backends.mlir.tosa.integer import fixed_point, layers, ops
from opforge.runner.catalog import load_catalog


def spelled(body):
    """`Q(x; scale, zero)` quantizes and dequantizes, `U` does so in uint8, and `W(w)` dequantizes
    the weights `w` by channel."""
    while found := re.search(r"\b([QU])\(((?:(?!\b[QU]\().)*?); ([^()]*)\)", body):
        rest = f"{found[3]}, " + ("-128, 127, i8" if found[1] == "Q" else "0, 255, u8")
        new = f"dequantize_per_tensor(quantize_per_tensor({found[2]}, {rest}), {rest})"
        body = body[: found.start()] + new + body[found.end() :]
    return re.sub(r"W\((\w+)\)", r"dequantize_per_channel(\1, \1_s, None, 0, -127, 127, i8)", body)


def model(shape, body, catalog=None, **weights):
    """With its one input `x`. Each weight `w` has the scales `w_s` and the bias `w_b`."""
    rng, constants = np.random.default_rng(0), {}
    for name, sizes in weights.items():
        size = 1 / 73 / np.sqrt(np.prod(sizes[1:]))
        constants[name] = rng.integers(-127, 128, sizes).astype(np.int8)
        constants[f"{name}_s"] = (size * rng.uniform(0.5, 1, sizes[0])).astype(np.float32)
        constants[f"{name}_b"] = rng.uniform(-1, 1, sizes[0]).astype(np.float32)
    types = {name: "i8" if a.dtype == np.int8 else "f32" for name, a in constants.items()}
    declared = [f"{name}: {types[name]}{list(a.shape)}" for name, a in constants.items()]
    graph = program(", ".join([f"x: f32{list(shape)}", *declared]), spelled(body), catalog)
    known = {tensor: constants[tensor.name] for tensor in graph.inputs[1:]}
    x = rng.standard_normal(shape).astype(np.float32)
    return replace(graph, inputs=graph.inputs[:1], constants=known), [x]


def conv(x, w, stride=1, padding=0, groups=1, dilation=1):
    return (
        f"convolution({x}, W({w}), {w}_b, [{stride}], [{padding}], [{dilation}], False, [0], "
        f"{groups})"
    )


def counted(graph):
    lowered = mlir.lower(graph, "tosa", integer_io=True)
    idle = ("const", "const_shape", "reshape")
    return lowered, Counter(name for name in ops_of(lowered.text) if name not in idle)


def verdict(graph, inputs, expected=None):
    backend = get_backend(installed("tosa"))
    got = effects(graph, backend, inputs)
    return compare_run(graph, inputs, got, None, backend, expected=expected)


X, Y = "Q(x; 0.031, -5)", "Q(x; 0.043, 11)"
IMAGE = (2, 4, 7, 6)
# The input's shape, what is quantized last, the weights, and the ops besides transposes.
LAYERS = {
    "conv": (IMAGE, conv(X, "w", 2, 1), {"w": (5, 4, 3, 3)}, "conv2d rescale"),
    "dilated": (IMAGE, conv(X, "w", 1, 2, 1, 2), {"w": (5, 4, 3, 2)}, "conv2d rescale"),
    "1-D": ((2, 4, 19), conv(X, "w", 2, 1), {"w": (70, 4, 3)}, "conv2d rescale"),
    "3-D": ((1, 2, 4, 5, 4), conv(X, "w", 1, 1), {"w": (3, 2, 1, 3, 3)}, "conv3d rescale"),
    "depthwise": (IMAGE, conv(X, "w", 1, 1, 4), {"w": (8, 1, 3, 3)}, "depthwise_conv2d rescale"),
    "grouped": (
        IMAGE,
        f"relu({conv(X, 'w', 1, 1, 2)})",
        {"w": (6, 2, 3, 3)},
        "clamp concat conv2d conv2d rescale rescale slice slice",
    ),
    "transposed": (
        IMAGE,
        f"convolution({X}, dequantize_per_tensor(w, 0.003, 2, -127, 127, i8), w_b, [2], [1], [1], "
        "True, [1], 1)",
        {"w": (4, 4, 3, 3)},
        "rescale transpose_conv2d",
    ),
    "padded first": (
        IMAGE,
        conv(f"Q(constant_pad_nd({X}, [0, 1, 2, 0]); 0.02, 9)", "w", 2),
        {"w": (5, 4, 3, 3)},
        "conv2d rescale table",
    ),
    "padded in float": (
        IMAGE,
        conv(f"constant_pad_nd(relu({X}), [1, 1, 1, 1])", "w"),
        {"w": (5, 4, 3, 3)},
        "clamp conv2d rescale",
    ),
    "linear": (
        (3, 5, 16),
        f"relu(view_copy(addmm(w_b, view_copy({X}, [15, 16]), permute_copy(W(w), [1, 0])), "
        "[3, 5, 9]))",
        {"w": (9, 16)},
        "clamp conv2d rescale",
    ),
    "linear, then bias": (
        (3, 5, 16),
        f"add.Tensor(bmm({X}, expand_copy(permute_copy(W(w), [1, 0]), [3, 16, 9])), w_b)",
        {"w": (9, 16)},
        "conv2d rescale",
    ),
    "coarse bias": (
        (40, 1),
        "addmm(w_b, Q(x; 0.9, 0), dequantize_per_tensor(v, 0.01, 0, -127, 127, i8))",
        {"w": (9, 1), "v": (1, 9)},
        "add conv2d rescale rescale",
    ),
    "matmul": (
        (2, 9, 4),
        f"div.Tensor(bmm({X}, permute_copy({X}, [0, 2, 1])), 2.0)",
        {},
        "matmul rescale",
    ),
    "add": (
        IMAGE,
        f"hardtanh(add.Tensor({X}, flip({X}, [3]), alpha=0.7), -1.0, 2.0)",
        {},
        "add clamp rescale rescale rescale reverse",
    ),
    "sub": (
        IMAGE,
        f"sub.Tensor(slice_copy({X}, 2, 0, 1), {X})",
        {},
        "rescale rescale rescale slice sub",
    ),
    "squeeze and excite": (
        IMAGE,
        f"mul.Tensor(Q(sigmoid(Q(mean.dim({X}, [2, 3], True); 0.031, -5)); 0.004, -128), {X})",
        {},
        "avg_pool2d mul rescale rescale rescale table",
    ),
    "mean": (IMAGE, f"mean.dim({X}, [1])", {}, "reduce_sum rescale rescale"),
    "mean of all": ((50,), f"mean.dim({X}, None)", {}, "reduce_sum rescale rescale"),
    "max pool": (
        IMAGE,
        f"max_pool2d_with_indices({X}, [3, 3], [2, 2], [1, 1])[0]",
        {},
        "max_pool2d table",
    ),
    "average": (IMAGE, f"Q(avg_pool2d({X}, [2, 2]); 0.031, 3)", {}, "avg_pool2d slice table"),
    "padded average": (
        IMAGE,
        f"avg_pool2d({X}, [3, 3], [1, 1], [1, 1])",
        {},
        "depthwise_conv2d rescale",
    ),
    "average of what is inside": (
        IMAGE,
        f"avg_pool2d({X}, [3, 3], [1, 1], [1, 1], False, False)",
        {},
        "depthwise_conv2d mul rescale",
    ),
    "cat": (
        IMAGE,
        f"cat([{conv(X, 'w', 1, 1)}, tanh({X})], 1)",
        {"w": (5, 4, 3, 3)},
        "concat conv2d rescale table",
    ),
    "pad": (IMAGE, f"constant_pad_nd({X}, [1, -1, 0, 2], 0.7)", {}, "pad slice table"),
    "chain": (IMAGE, f"where.self(gt.Scalar({X}, 1), gelu({X}), neg(exp({X})))", {}, "table"),
    "uint8": (
        IMAGE,
        conv(f"U({conv('U(x; 0.03, 120)', 'w', 1, 1)}; 0.03, 90)", "w"),
        {"w": (4, 4, 3, 3)},
        "conv2d conv2d rescale rescale",
    ),
}


def layer(name):
    shape, body, weights, _ = LAYERS[name]
    return model(shape, f"return Q({body}; 0.027, -20)", **weights)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_integer_ops_that_give_its_levels(name):
    graph, inputs = layer(name)
    lowered, found = counted(graph)
    assert "f32" not in lowered.text
    del found["transpose"]
    assert " ".join(sorted(found.elements())) == LAYERS[name][3]
    assert verdict(graph, inputs).ok


NET = f"""
    a = Q(hardtanh({conv("Q(constant_pad_nd(x, [0, 1, 0, 1]); 0.031, -5)", "stem", 2)}, 0.0, 6.0); 0.02, -128)
    b = Q(hardtanh(Q({conv("a", "expand")}; 0.03, 4), 0.0, 6.0); 0.03, 4)
    c = Q(relu({conv("Q(constant_pad_nd(b, [1, 1, 1, 1]); 0.015, -128)", "deep", 1, 0, 16)}); 0.015, -128)
    d = Q(add.Tensor(a, Q({conv("c", "narrow")}; 0.025, -3)); 0.04, -30)
    e = Q(view_copy(Q(mean.dim(d, [-1, -2], True); 0.04, -30), [1, 8]); 0.02, -30)
    return Q(addmm(last_b, e, permute_copy(W(last), [1, 0])); 0.02, 1)
"""  # noqa: E501


def net():
    sizes = {"stem": (8, 3, 3, 3), "expand": (16, 8, 1, 1), "deep": (16, 1, 3, 3)}
    return model((1, 3, 32, 32), NET, **sizes, narrow=(8, 16, 1, 1), last=(10, 8))


def test_channels_stay_last_and_pads_join_their_convolutions():
    found = counted(net()[0])[1]
    assert (found["transpose"], found["pad"], found["table"]) == (1, 0, 2)


def test_levels_in_the_signature_give_what_floats_do():
    (graph, (x,)), backend = net(), get_backend(installed("tosa"))
    lowered = counted(graph)[0]
    (scale, zero), (out_scale, out_zero) = lowered.parameters[0].grid, lowered.results[0].grid
    assert (scale, zero, out_scale, out_zero) == (np.float32(0.031), -5, np.float32(0.02), 1)
    levels = opforge.call("quantize_per_tensor", x, scale, zero, -128, 127, np.int8)
    (answer,) = TOOLS.run("tosa", lowered.text, [levels])
    floats = (answer.view(np.int8).astype(np.float32) - out_zero) * np.float32(out_scale)
    np.testing.assert_array_equal(floats.reshape(1, 10), backend.run_program(graph, [x])[0])


def test_vela_puts_a_whole_net_on_the_npu(tmp_path):
    installed("tosa")
    (path := tmp_path / "net.tosa").write_bytes(flatbuffer(counted(net()[0])[0].text))
    on_cpu, on_npu = by_vela(path)
    assert on_cpu == 0 and on_npu >= 6


def test_what_was_left_in_float_stays_so():
    body = f"""
        a = Q({conv(X, "w", 1, 1)}; 0.03, 2)
        b = Q(_softmax(a, 1, False); 0.004, -128)
        return sigmoid({conv("b", "w")}), add.Tensor(a, x)
    """
    graph, inputs = model((1, 4, 24, 24), body, w=(4, 4, 3, 3))
    lowered, found = counted(graph)
    assert (found["conv2d"], found["rescale"]) == (2, 1)
    assert [port.grid for port in (*lowered.parameters, *lowered.results)] == [None] * 3
    assert verdict(graph, inputs).ok


def test_a_users_op_joins_a_table_without_its_reference(tmp_path):
    (path := tmp_path / "ops.yaml").write_text(
        "ops:\n  acme::softsign:\n    args: 'x: Float, gain: float'\n"
        "    rules: out = new(x.shape, x.dtype)\n    map: out = gain * x / (1 + abs(x))\n"
    )
    graph, _ = model((256,), f"return Q(softsign(tanh({X}), 3.0); 0.013, 7)", load_catalog(path))
    lowered, found = counted(graph)
    assert found == {"table": 1}
    installed("tosa")
    (got,) = TOOLS.run("tosa", lowered.text, [ops.LEVELS])
    x = np.tanh((np.arange(-128, 128) + 5) * 0.031)
    assert got.view(np.int8).tolist() == (np.rint(3 * x / (1 + abs(x)) / 0.013) + 7).tolist()


@pytest.mark.parametrize("ratio", [2.0**-40, 3e-10, 0.00123, 1 - 2.0**-40, 1, 2.0**28 * 1.5])
def test_a_multiplier_has_31_bits(ratio):
    (multiplier,), (shift,) = ops.fixed_point(np.array([ratio], np.float64))
    assert 2 <= shift <= 62
    assert abs(np.ldexp(float(multiplier), -shift) - ratio) <= max(ratio * 2.0**-30, 2.0**-63)


def test_a_level_moves_only_beside_a_tie():
    """Against a float64 convolution, with the bound that an int32 bias implies."""
    graph, (x,) = model((1, 8, 40, 40), f"return Q({conv(X, 'w')}; 0.027, 0)", w=(6, 8, 1, 1))
    (got,) = get_backend(installed("tosa")).run_program(graph, [x])
    w, scales, bias = (array.astype(np.float64) for array in graph.constants.values())
    image = (np.rint(x * np.float32(1 / 0.031)) - 5).clip(-128, 127) + 5
    ratios = (scales * 0.031 / 0.027)[:, None, None]
    steps = np.einsum("oc,nchw->nohw", w[:, :, 0, 0], image) * ratios + bias[:, None, None] / 0.027
    error = np.abs(np.rint(got / 0.027) - steps.clip(-128, 127))
    assert (error > 0.5).any() and (error <= 0.5 + ratios / 2 + 1e-4).all()


def wrong_zero_point(real):
    return lambda tosa, x, w, b, geometry, zeros: real(tosa, x, w, b, geometry, (zeros[0] ^ 1, 0))


def wrong_padding(real):
    return lambda x, grid, geometry: (
        real(x, grid, geometry)
        if not x.padded_from
        else (
            x.builder.surround(x.padded_from[0], x.like(grid.zero + 1), x.padded_from[2]),
            geometry,
        )
    )


FAULTS = {
    "an input's zero point": (layers, "native_convolution", wrong_zero_point),
    "the padding's level": (layers, "_without_padding", wrong_padding),
    "a multiplier, by 0.05%": (ops, "fixed_point", lambda real: lambda r: real(r * 1.0005)),
    "a result's zero point": (
        fixed_point,
        "_in_fractions",
        lambda real: lambda *args: real(*args[:-1], args[-1] + 1),
    ),
    "a bias, by two units": (
        fixed_point,
        "_at_once",
        lambda real: lambda term, ratio, offset, zero: real(term, ratio, offset + 2 * ratio, zero),
    ),
}


def test_a_deep_net_passes_though_some_levels_move():
    comparison = verdict(*net())
    assert comparison.ok and re.search(r"level by level: [1-9]", comparison.method)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    module, name, spoiled = FAULTS[fault]
    monkeypatch.setattr(module, name, spoiled(getattr(module, name)))
    assert "are off, and not at a tie" in verdict(*net()).problem


def test_saved_results_may_differ_at_ties_only():
    graph, inputs = model((1, 8, 40, 40), f"return Q({conv(X, 'w')}; 0.027, 0)", w=(6, 8, 1, 1))
    (right,) = effects(graph, get_backend("reference"), inputs)
    comparison = verdict(graph, inputs, [right])
    assert comparison.ok and comparison.largest_error > 0.02
    assert verdict(graph, inputs, [right + np.float32(0.027)]).failed


def test_the_command_reports_its_levels_and_what_stays_float(tmp_path, capsys):
    def lowered(body, *options):
        (path := tmp_path / "p.ops").write_text(
            f"def main(x: f32[2, 8]):\n    return {spelled(body)}\n"
        )
        status = main(["lower", str(path), *options])
        out, notes = capsys.readouterr()
        return status, out, " ".join(notes.split())

    table, options = f"U(tanh({X}); 0.5, 130)", ["--to", "tosa", "--integer-io"]
    status, out, notes = lowered(table, *options, "--json")
    levels = [(each["role"], each["zero_point"]) for each in json.loads(out)["levels"]]
    assert (status, levels) == (0, [("input", -5), ("result", 2)])
    assert "input 0 (x) is int8, with scale 0.031 and zero point -5" in notes
    assert "stay in float" not in notes
    status, out, notes = lowered(table, "--to", "tosa")
    assert "%x: tensor<2x8xf32>" in out and "tosa.table" in out and "--integer-io" in notes
    assert "1 _softmax" in lowered(f"Q(_softmax({X}, 1, False); 0.5, 0)", *options)[2]
    status, _, notes = lowered("tanh(x)", *options)
    assert status == 2 and "needs a statically quantized model" in notes
    assert lowered(table, "--to", "stablehlo", "--integer-io")[0] == 2


def test_dynamic_scales_are_float32_in_tosa():
    body = """
        scale, zero = choose_qparams.tensor(x, -128, 127, 1e-7, i8)
        levels = quantize_per_tensor.tensor(x, scale, zero, -128, 127, i8)
        rows = dequantize_per_tensor.tensor(levels, scale, zero, -128, 127, i8)
        return addmm(w_b, rows, permute_copy(W(w), [1, 0])), scale, zero
    """
    graph, inputs = model((5, 16), body, w=(9, 16))
    assert (
        "Carried as tensor<1xf32>: output 1 (scale), float64[1]" in mlir.lower(graph, "tosa").text
    )
    assert verdict(graph, inputs).ok
