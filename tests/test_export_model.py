"""`export MODEL --to c`, built and run. benchmarks/models/as_c.py does that for pretrained ones."""

import itertools
import platform
import subprocess
import sys
from pathlib import Path

import narrow_programs
import numpy as np
import pytest
from exported_models import (
    BAD_ARENA,
    BAD_POINTER,
    BAD_SIZE,
    DAMAGED_WEIGHTS,
    OK,
    OTHER_WEIGHTS,
    REFUSED,
    Loaded,
    Net,
    c_array,
    decoder,
    run,
    saved,
)
from small_models import module_of, relative_error, small_model
from test_engine_low_precision import program_of

import opforge
from opforge.cli.main import main
from opforge.core.arrays import aligned_bytes, aligned_copy
from opforge.core.paths import DATA
from opforge.core.sizes import Symbols
from opforge.exporter import CPUS
from opforge.exporter.model import unserved
from opforge.exporter.model.dims import Dim, Domain
from opforge.exporter.model.flattening import Flattened
from opforge.exporter.model.memory import Memory
from opforge.exporter.model.plans import Plan
from opforge.exporter.model.rehearsal import Rehearsal
from opforge.exporter.model.targets import PORTABLE, TUNED_TARGETS, StandIn
from opforge.runner.catalog import load_catalog
from opforge.testing import working_backend

REGISTRY = DATA / "examples/ops.yaml"
PROGRAM = """
def main(table: f32[7, 6], ids: i64[5], int: f32[6], total: f32[5, 6]):
    rows = acme.rms_norm(embedding(table, ids), int)
    copy_(total, add(total, rows))
    return tanh(mul(rows, arange(6, dtype=f32))), rand([3]), ids
"""
CACHED = """
def main(cache: f32[4, 2], at: i64[1], new: f32[1, 2], ids: i64[1]):
    updated = index_put(cache, [at], new)
    row = embedding(updated, ids)
    copy_(cache, updated)
    return row
"""
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DPAINTED_BYTES=0"]


def inputs():
    rng = np.random.default_rng(1)
    table, weight, total = (rng.standard_normal(n, np.float32) for n in ((7, 6), 6, (5, 6)))
    return table, np.array([6, 0, 3, 3, 1]), weight, total


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    working_backend("cpu")
    folder = tmp_path_factory.mktemp("model")
    (folder / "net.ops").write_text(PROGRAM)
    flags, ops = ["-std=c11", "-Wpedantic"], opforge.load(REGISTRY)
    return Net(folder / "net.ops", folder / "with space", *flags, ops=ops)


@pytest.fixture(scope="module")
def net(built):
    return built.load()


def test_a_program_with_a_users_op_gives_what_it_gives_in_python(net):
    path = net.folder.with_name("net.ops")
    program = opforge.load(REGISTRY).program(path, backend="reference", seed=0)
    ours, theirs = inputs(), inputs()
    assert net.call("reset", net.arena) == OK
    for _ in range(2):  # the total grows, and the random numbers are fresh
        expected = program(*theirs)
        got = net.results(*ours, like=expected)
        for mine, wanted in zip([*got, ours[-1]], [*expected, theirs[-1]], strict=True):
            np.testing.assert_allclose(mine, wanted, 1e-5, 1e-6)
    assert net.call("seed", net.arena, 1) == OK
    assert (net.results(*ours, like=expected)[1] == expected[1]).all()


def test_bad_calls_return_a_status(net):
    table, ids, weight, total = inputs()
    results = np.zeros((5, 6), np.float32), np.zeros(3, np.float32), np.zeros(5, np.int64)
    assert net.call("run", net.arena, table, ids + 1, weight, total, *results) == REFUSED
    assert net.message().endswith("embedding: indices holds 7, but weight float32[7,6] has 7 rows")
    assert net.call("failed_step", net.arena) == 0
    assert (total == inputs()[-1]).all()
    for wrong in 0, table.ctypes.data + 1:
        assert net.call("run", net.arena, wrong, ids, weight, total, *results) == BAD_POINTER
    assert (net.call("failed_step", net.arena), net.message()) == (-1, "")
    unready = aligned_bytes(net.arena.size)
    unready[:] = 0
    for arena in 0, net.arena[8:], unready:
        assert net.call("run", arena, table, ids, weight, total, *results) == BAD_ARENA
    assert net.call("init", unready[8:]) == BAD_ARENA


def test_a_weights_file_is_checked(net, tmp_path):
    def read(folder):
        return aligned_copy(np.fromfile(folder / "src/weights.c.bin", np.uint8))

    arena, weights = aligned_bytes(net.arena.size), read(net.folder)
    assert net.call("init_from", arena, weights, weights.size) == OK
    for size in 0, 63, weights.size - 4:
        assert net.call("init_from", arena, weights, size) == DAMAGED_WEIGHTS
    for place in range(weights.size):
        weights[place] ^= 1
        status = net.call("init_from", arena, weights, weights.size)
        assert status == (OTHER_WEIGHTS if 8 <= place < 24 else DAMAGED_WEIGHTS)
        weights[place] ^= 1
    assert net.call("reset", arena) == BAD_ARENA
    (tmp_path / "net.ops").write_text(PROGRAM.replace("arange(6,", "arange(1, 7,"))
    opforge.load(REGISTRY).export(tmp_path / "net.ops", to="c", output=tmp_path / "other")
    assert net.call("init_from", arena, read(tmp_path / "other"), weights.size) == OTHER_WEIGHTS


def test_the_self_test_names_the_first_step_that_differs(built, tmp_path):
    assert run(built.self_test()).startswith("ok net: 7 steps ran\n  a run took ")
    (kernel,) = built.folder.glob("src/kernels/reduce_*.h")
    faulty = tmp_path / "faulty.c"
    wrapper = kernel.with_name(kernel.name.replace(".kernel.h", ".c")).read_text()
    wrong = kernel.read_text().replace("v_rsqrt(", "1.001f * v_rsqrt(")
    faulty.write_text(wrapper.replace(f'#include "{kernel.name}"', wrong))
    program = built.self_test(faulty, f"-I{kernel.parent}", "-Wl,--allow-multiple-definition")
    answer = subprocess.run([program], capture_output=True, text=True)
    assert answer.returncode == 1
    assert "the first step that differs is 1, net.ops:3:12: rms_norm" in answer.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_it_has_no_heap_no_state_and_only_its_own_names(built, require_tool):
    lines = run(require_tool("objdump"), "-t", built.object).splitlines()
    symbols = [(words[1], words[-3], words[-1]) for x in lines if len(words := x.split()) > 3]
    assert [name for _, part, name in symbols if part in (".bss", ".data") and name != part] == []
    assert [name for kind, _, name in symbols if kind == "g" and name[:4] != "net_"] == []
    needed = " ".join(name for _, part, name in symbols if part == "*UND*")
    assert not any("aten_copy" in name for _, _, name in symbols)  # a copy brings no rules
    assert "tanhf" in needed and not any(x in needed for x in ("alloc", "printf", "pthread"))


def test_it_is_the_same_from_another_folder_and_process(net, tmp_path):
    words = ["export", net.folder.with_name("net.ops"), "--to", "c", "--registry", REGISTRY]
    run(sys.executable, "-m", "opforge", *words, "-o", tmp_path)
    record = ".opforge-export.json"
    assert (tmp_path / record).read_text() == (net.folder / record).read_text()
    texts = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(str(DATA) in text or str(net.folder.parent) in text for text in texts)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ops neg", "--ops is for exporting ops"),
        ("--for p.ops", "give a model or --for, not both"),
        ("--threads 2", "--threads needs --tuned"),
        ("--tuned --threads 0", "--threads is 0"),
        ("--target neno", "did you mean 'neon'?"),
        ("--namespace math", "C or CMake has that name already"),
    ],
)
def test_bad_options_are_named(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("p.ops").write_text("def main(x: f32[2]):\n    return neg(x)\n")
    assert main(["export", "p.ops", "--to", "c", "-o", "out", *words.split()]) == 2
    assert cause in capsys.readouterr().err and not Path("out").exists()
    assert tuple(TUNED_TARGETS) == CPUS


@pytest.mark.slow
@pytest.mark.parametrize("op", ["nonzero", "special_airy_ai"])
def test_all_that_cannot_be_exported_is_listed(op, torch, tmp_path, capsys):
    module = module_of(torch, lambda _, x: getattr(torch.ops.aten, op)(x))
    dims = ({0: torch.export.Dim("n")},)
    path = saved(torch, tmp_path / "m.pt2", module, torch.ones(4), dynamic_shapes=dims)
    assert main(["export", str(path), "--to", "c", "-o", str(tmp_path / "out")]) == 3
    said = capsys.readouterr().err
    assert op in said and "x_dim0 has no upper bound" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_portable_products_give_what_their_steps_give(count=25):
    """Of random layers in each precision, as the exporter runs them for its self-test."""
    stand_in, catalog, cpu = StandIn(PORTABLE), load_catalog(), working_backend("cpu")
    for seed in range(count):
        drawn = narrow_programs.PlainLayer(seed)
        program, given = program_of(drawn.text, **drawn.arrays)
        plan = Plan.of(Flattened(program, catalog, cpu, stand_in), Domain(), stand_in)
        plan.points.append({})
        memory = Memory([plan], len(given), 1, False)
        got = Rehearsal(plan, memory, stand_in).run(given)
        wanted = working_backend(drawn.oracle).run_program(program, given)
        for ours, theirs in zip(got, wanted, strict=True):
            narrow_programs.assert_same(ours.reshape(theirs.shape), theirs, signs_matter=False)


@pytest.mark.slow
def test_a_decoder_generates_tokens_under_the_sanitizers(torch, tmp_path):
    torch.manual_seed(0)
    module, length = decoder(torch), torch.export.Dim("length", max=40)
    example, dims = (torch.tensor([1, 2, 3]), torch.arange(3)), ({0: length}, {0: length})
    path = saved(torch, tmp_path / "lm.pt2", module, *example, dynamic_shapes=dims)
    net = Net(path, tmp_path / "lm", *SANITIZERS)
    assert run(net.self_test()).startswith("ok lm")
    generate = net.program(Path(__file__).with_name("generate_tokens.c"))
    for prompt in [5], [7, 1], [*range(16)], [*range(40)]:
        ids, start, tokens = torch.tensor(prompt), 0, []
        for _ in range(8):
            with torch.no_grad():
                logits = module(ids, torch.arange(start, start := start + len(ids)))
            tokens.append((ids := logits[-1:].argmax(-1)).item())
        assert run(generate, 8, *prompt).split() == [*map(str, tokens)]
        assert len(set(tokens)) > 2
    assert run(generate, 1, *[0] * 41) == f"status {BAD_SIZE}: "
    assert "status 1: words: embedding: indices holds 40" in run(generate, 1, 40)
    assert "status 1: places: embedding: indices holds 48" in run(generate, 10, *range(40))


@pytest.mark.slow
def test_a_refused_run_takes_back_its_update_of_a_cache(tmp_path):
    (tmp_path / "p.ops").write_text(CACHED)
    net = Net(tmp_path / "p.ops", tmp_path / "p").load()
    cache, new, out = np.zeros((4, 2), np.float32), np.ones((1, 2), np.float32), np.zeros(2, "f")
    assert net.call("run", net.arena, cache, np.array([1]), new, np.array([4]), out) == REFUSED
    assert net.call("failed_step", net.arena) == 2 and not cache.any()
    assert net.call("run", net.arena, cache, np.array([1]), new, np.array([1]), out) == OK
    assert cache.sum(1).tolist() == [0, 2, 0, 0] and out.all()


@pytest.mark.slow
def test_an_image_of_any_size_within_its_bounds(torch, tmp_path):
    nn, dim = torch.nn, torch.export.Dim
    module = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    dims = ({2: dim("height", min=8, max=60), 3: dim("width", min=8, max=60)},)
    path = saved(torch, tmp_path / "m.pt2", module, torch.ones(1, 3, 20, 24), dynamic_shapes=dims)
    net = Net(path, tmp_path / "m").load()
    for size in (8, 8), (60, 60), (9, 33), (34, 13):
        x = torch.randn(1, 3, *size)
        expected = module(x).detach().numpy()
        (got,) = net.results(*size, x.numpy(), like=[expected])
        assert relative_error(got, expected) < 1e-5
    for size in (7, 8), (8, 61), (-1, 8):
        assert net.call("run", net.arena, *size, x.numpy(), got) == BAD_SIZE


@pytest.mark.slow
def test_control_flow_in_bfloat16_with_cmake(torch, tmp_path, require_tool):
    def forward(self, x, count):
        def turn(i, a, b):
            return i + 1, b.clone(), torch.cond(a.sum() > 0, self.layer, lambda a: -2 * a, (a,))

        start = torch.zeros_like(count), x, x.flip(0)
        return torch.while_loop(lambda i, a, b: i < count, turn, start)[1:]

    torch.manual_seed(0)
    module = module_of(torch, forward, layer=torch.nn.Linear(8, 8).bfloat16()).requires_grad_(False)
    x = torch.tensor([[1.0] * 8, [-3.0] * 8, [2.5] * 8]).bfloat16()
    path = saved(torch, tmp_path / "flow.pt2", module, x, torch.tensor(3))
    cmake, build = require_tool("cmake"), tmp_path / "build"
    source = opforge.export(path, to="c", output=tmp_path / "flow").folder
    run(cmake, "-S", source, "-B", build, "-DCMAKE_C_FLAGS=-O0 -Werror", "-DBUILD_SHARED_LIBS=ON")
    run(cmake, "--build", build)
    assert "100% tests passed" in run(require_tool("ctest"), "--test-dir", build)
    net = Loaded(source, "flow", build / "libflow.so")
    python = opforge.program(path, backend="reference")
    for sign, count in (1, 0), (1, 1), (-1, 2), (1, 5), (-1, 5):
        given = opforge.call("clone", sign * x, backend="reference"), np.array(count)
        expected = python(*given)
        for ours, theirs in zip(net.results(*given, like=expected), expected, strict=True):
            assert relative_error(ours, theirs) < 0.02


TWO_AT_ONCE = """
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include "cnn.h"
#include "net.h"

static _Alignas(64) unsigned char arenas[2][CNN_ARENA_BYTES], other[NET_ARENA_BYTES];
static const float x[] = {%s};
static float y[2][CNN_OUT_COUNT];

typedef struct { cnn_task task; void *closure; int64_t count; int worker; } share;
static void *work(void *given) {
    const share *s = given;
    for (int64_t i = s->worker; i < s->count; i += 3) s->task(s->closure, i, s->worker);
    return NULL;
}
static void parallel(void *calls, cnn_task task, void *closure, int64_t count) {
    pthread_t threads[3];
    share shares[3];
    for (int i = 0; i < 3; i++) {
        shares[i] = (share){task, closure, count, i};
        pthread_create(&threads[i], NULL, work, &shares[i]);
    }
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    ++*(int *)calls;
}
static void *alone(void *status) { return *(int *)status = cnn_run(arenas[0], x, y[0]), NULL; }

int main(void) {
    int calls = 0, status = -1;
    pthread_t thread;
    if (net_init(other) || cnn_init(arenas[0]) || cnn_init(arenas[1])) return 1;
    if (cnn_set_threads(arenas[1], 4, parallel, &calls) != CNN_BAD_SIZE) return 2;
    if (cnn_set_threads(arenas[1], 3, parallel, &calls)) return 3;
    pthread_create(&thread, NULL, alone, &status);
    if (cnn_run(arenas[1], x, y[1]) || pthread_join(thread, NULL) || status) return 4;
    if (!calls || memcmp(y[0], y[1], sizeof y[0])) return 5;
    for (int i = 0; i < CNN_OUT_COUNT; i++) printf("%%.9g ", y[0][i]);
}
"""


@pytest.mark.slow
def test_tuned_for_neon_two_exports_and_two_arenas(torch, tmp_path_factory, tmp_path, require_tool):
    model, arm = small_model(torch, tmp_path_factory, "convolutional"), "aarch64-linux-gnu-gcc"
    options = {"compiler": require_tool(arm), "namespace": "cnn", "target": "neon", "threads": 3}
    cnn, qemu = Net(model.path, tmp_path / "cnn", **options), require_tool("qemu-aarch64")
    assert run(qemu, cnn.self_test("-static")).startswith("ok cnn")
    (tmp_path / "net.ops").write_text("def main(x: f32[4]):\n    return neg(x)\n")
    net = Net(tmp_path / "net.ops", tmp_path / "net", compiler=arm)
    (tmp_path / "main.c").write_text(TWO_AT_ONCE % c_array(model.input))
    both = cnn.program(tmp_path / "main.c", net.object, net.command[-1], "-static", "-pthread")
    got = np.array(run(qemu, both).split(), np.float32).reshape(model.expected.shape)
    assert relative_error(got, model.expected) < 1e-5
    for_x86 = subprocess.run(
        ["cc", "-fsyntax-only", cnn.folder / "src/steps.c"], capture_output=True
    )
    assert platform.machine() != "x86_64" or b"laid out for neon" in for_x86.stderr


@pytest.mark.slow
def test_int8_keyword_spotting_on_a_cortex_m(torchao, tmp_path, require_tool, monkeypatch):
    require_tool("arm-none-eabi-gcc"), require_tool("qemu-system-arm")
    monkeypatch.syspath_prepend(DATA / "benchmarks/models")
    import keywords

    assert not keywords.main(tmp_path)


@pytest.mark.parametrize("name", ["topk", "run"])
def test_a_model_may_have_a_name_that_its_code_uses(name, tmp_path):
    (tmp_path / f"{name}.ops").write_text("def main(x: f32[4]):\n    return topk(x, 2)\n")
    folder = opforge.export(tmp_path / f"{name}.ops", to="c", output=tmp_path / "out").folder
    sources = [*folder.glob("src/*.c"), *folder.glob("src/kernels/*.c"), *folder.glob("test/*.c")]
    run("cc", "-fsyntax-only", "-Werror", *sources)


def test_the_search_finds_each_size_that_no_plan_serves(monkeypatch):
    dims = [Dim(name, name, 1, 40, 2) for name in "hw"]

    def domain_at(point):
        fixed = {name: value for name, value in point.items() if value < 2}
        symbols = Symbols({name: n for name, n in point.items() if name not in fixed})
        h, w = map({**fixed, **symbols.dims}.get, "hw")
        _ = h % 2 == 0, w % 2 == 0, h == 37 and w == 19, h * w > 12
        return Domain(dims, fixed, symbols)

    domains, search = [], unserved.Search(dims)
    while point := search.outside(domains):
        assert not any(each.values_at(point) for each in domains)
        domains.append(domain_at(point))
    for h, w in itertools.product(range(1, 41), repeat=2):
        assert any(each.values_at({"h": h, "w": w}) for each in domains)
    monkeypatch.setattr(unserved, "MOST_TESTS", 100)
    with pytest.raises(unserved.TooIntricate):
        unserved.Search(dims).outside(domains)


@pytest.mark.slow
def test_a_position_may_be_0_and_shapes_are_those_of_every_plan(torch, tmp_path):
    def forward(_, x, table, start):
        torch._check(start >= 0)
        torch._check(start <= 3)
        return x * x.shape[0] ** 0.5 + table[start : start + 2], torch.cat([x, x])

    dims = ({0: torch.export.Dim("n", max=3)}, None, torch.export.Dim.DYNAMIC)
    x, table = torch.ones(3, 2), torch.arange(5.0)
    path = saved(
        torch, tmp_path / "p.pt2", module_of(torch, forward), x, table, 2, dynamic_shapes=dims
    )
    net = Net(path, tmp_path / "p").load()
    for n, start in (1, 0), (3, 0), (2, 3):
        expected = [each.numpy() for each in forward(None, x[:n], table, start)]
        got = net.results(n, start, x.numpy(), table.numpy(), like=expected)
        assert relative_error(got[0], expected[0]) < 1e-6
    assert net.call("run", net.arena, 1, -1, x.numpy(), table.numpy(), *got) == BAD_SIZE
    readme = (net.folder / "README.md").read_text()
    assert "`float32[x_dim0, 2]`, result" in readme and "`float32[at most 6, 2]`, result" in readme
