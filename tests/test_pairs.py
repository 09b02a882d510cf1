"""`opforge.check(kernel, against=reference, examples=...)`."""

import collections
import concurrent.futures
import ctypes
import dataclasses
import importlib
import itertools
import re
import subprocess
import threading
import time

import numpy as np
import pytest
from conftest import missing

import opforge
from opforge.core.paths import DATA
from opforge.testing import assert_matches

X = np.random.default_rng(0).standard_normal((4, 16)).astype(np.float32)
W = X[0].copy()


def check(kernel, reference, *example, count=30, **options):
    return opforge.check(kernel, against=reference, examples=[example], count=count, **options)


def rerun(failure, kernel, reference):
    assert "opforge" not in failure.rerun.replace(failure.saved or "\0", "")
    exec(failure.rerun, {"kernel": kernel, "reference": reference})


def only_failure(kernel, reference, *example, twin=None, raises=AssertionError, **options):
    """Whose script must fail too, and must pass with the twin."""
    report = check(kernel, reference, *example, **options)
    assert not report.ok and report.failures, report
    failure = report.failures[0]
    with pytest.raises(raises):
        rerun(failure, kernel, reference)
    rerun(failure, twin or reference, reference)
    return failure


def calls_of(reference, *example, **options):
    seen = []

    def kernel(*args, **kwargs):
        seen.append(args)
        return reference(*args, **kwargs)

    assert check(kernel, reference, *example, in_process=True, count=None, **options).ok
    return seen


def scale(x, w):
    return x * w


def test_a_tail_is_found_and_shrunk():
    def kernel(x):
        return x[:, : max(x.shape[1] // 8 * 8, min(x.shape[1], 8))].sum(1)

    failure = only_failure(kernel, lambda x: x.sum(1), X)
    assert failure.kind == "wrong result" and failure.args[0].shape == (1, 9)
    assert len(failure.rerun.splitlines()) < 10


def test_equal_sizes_move_together_and_dtypes_stay():
    seen = calls_of(scale, X, W)
    assert len({x.shape for x, _ in seen}) > 20 and max(w.size for _, w in seen) > 4096
    assert all(x.shape[1:] == w.shape and x.dtype == w.dtype == np.float32 for x, w in seen)
    assert any(not x.flags.c_contiguous for x, _ in seen)
    assert any(np.isnan(x).any() for x, _ in seen)


def test_refusals_teach_multiples_and_ratios():
    def rotate(x, cos):
        return x.reshape(len(x), 2, cos.shape[0]) * cos

    seen = calls_of(rotate, X, W[:8].copy())
    assert len({x.shape[1] for x, _ in seen}) > 8


def test_an_integer_that_is_a_size_moves_with_it():
    seen = calls_of(lambda x, n, total: x + 1, X, 16, 64)
    assert all(x.shape[1] == n and x.size == total for x, n, total in seen)
    assert len({n for _, n, _ in seen}) > 8


def test_indices_stay_in_range_and_offsets_in_order():
    index, offsets = np.array([3, 2, 3, 2, 3]), np.array([0, 3, 4, 9, 16])
    seen = calls_of(lambda x, index: x[index], X, index)
    assert {n for x, i in seen if len(x) >= 4 for n in i.tolist()} == {2, 3}

    def segments(w, offsets):
        return np.array([w[a:b].sum() for a, b in itertools.pairwise(offsets)], w.dtype)

    for w, drawn in calls_of(segments, W, offsets):
        assert drawn[0] == 0 and drawn[-1] == len(w) and (np.diff(drawn) >= 0).all()
    failure = only_failure(lambda w, at: np.add.reduceat(w, at[:-1]), segments, W, offsets)
    assert not np.diff(failure.args[1]).all()


def test_one_group_becomes_several_but_a_broadcast_stays():
    def grouped(x, w):
        return x * np.repeat(w, x.shape[1] // w.shape[1], 1)

    def tiled(x, w):
        return x * np.tile(w, (1, x.shape[1] // w.shape[1]))

    column = X[:, :1].copy()
    assert only_failure(tiled, grouped, X, column, count=60).args[1].shape[1] > 1
    for reference in (scale, lambda x, w: np.concatenate([x, w], 1)):
        assert {w.shape[1] for _, w in calls_of(reference, X, column)} == {1}


def test_a_misspelt_name_narrows_no_other_argument():
    with pytest.raises(opforge.BadInput, match="names 'v', but the example has x, w"):
        check(scale, scale, X, W, args="v: Float")
    seen = calls_of(lambda x, w, by: x * w * by, X, W, 2.5, args="a: Float, b: Float", fixed="by")
    assert {by for _, _, by in seen} == {2.5}


def test_one_call_needs_no_list_round_it():
    assert opforge.check(scale, against=scale, examples=(X, W), count=3).ok


def test_a_group_norm_of_a_matrix_has_a_bound(torch):
    def reference(x):
        return torch.nn.functional.group_norm(x, 4)

    def kernel(x, eps=1e-5):
        var, mean = torch.var_mean(groups := x.unflatten(1, (4, -1)), 2, False, True)
        return ((groups - mean) / (var + eps).sqrt()).flatten(1)

    x = torch.from_numpy(X + 30)
    assert check(kernel, reference, x, count=1).ok
    assert check(lambda x: kernel(x, 1e-2), reference, x, count=1, shrink=False).failures


def test_types_and_options_narrow_the_calls():
    seen = calls_of(scale, X, W, args="x: Float[*_, D], w: Float[D]", fixed="D")
    assert {w.shape for _, w in seen} == {(16,)} and {x.ndim for x, _ in seen} >= {1, 2, 3}
    seen = calls_of(scale, X, W, args="x: Float[4, _], w: Float[_]", contiguous=True, finite=True)
    assert {len(x) for x, _ in seen} == {4} and len({x.shape for x, _ in seen}) > 8
    assert all(a.flags.c_contiguous and np.isfinite(a).all() for call in seen for a in call)
    seen = calls_of(scale, X, 2.5, fixed=["w", "x.shape[0]"])
    assert {(len(x), w) for x, w in seen} == {(4, 2.5)}


def test_numbers_vary_but_not_those_for_tuning():
    seen = calls_of(lambda x, by, axis, block: (x * by).sum(axis), X, 2.5, 1, 128)
    _, by, axis, block = map(set, zip(*((0, *call[1:]) for call in seen), strict=True))
    assert len(by) > 2 and axis == {-1, 0, 1} and block == {128}


@dataclasses.dataclass
class Weights:
    w: np.ndarray
    by: float


Both = collections.namedtuple("Both", "first second")


def test_nested_arguments_and_results():
    def reference(xs, weights, *, extra):
        return {"sum": Both(xs[0] + xs[1], xs[0] * weights.w * weights.by), "n": extra["bias"].size}

    def kernel(xs, weights, *, extra):
        total = xs[1] + xs[0]
        return {"n": extra["bias"].size, "sum": [total, xs[0] * weights.by * weights.w]}

    example = opforge.Example([X, X + 1], Weights(W, 2.0), extra={"bias": W})
    assert opforge.check(kernel, against=reference, examples=[example], count=30).ok


@pytest.mark.parametrize(
    "examples",
    [[{"x": X, "axis": 0}], [((X,), {"axis": 0})], [(X, {"axis": 0})], [X], X, ["4x16 axis=0"]],
)
def test_the_spellings_of_an_example(examples):
    def reference(x, axis=1):
        return x.cumsum(axis)

    assert opforge.check(reference, against=reference, examples=examples, count=3).compared == 3


def test_scalars_and_zero_dims():
    assert check(lambda a, b: b * a, scale, np.array(2, np.float32), np.float32(3)).ok
    assert check(lambda x: float(x.sum(dtype=float)), lambda x: x.sum().item(), X).ok
    assert not check(lambda a, b: a + b, scale, np.array(2.0), 2.0).ok


def test_what_a_careless_kernel_does():
    def in_place(x, w):
        x *= w
        return x.copy()

    def unwritten(x, w):
        out = np.empty_like(x)
        out[:8] = (x * w)[:8]
        return out

    def stray(x, w):
        np.lib.stride_tricks.as_strided(w, (len(w) + 1,))[-1] = 7
        return x * w

    def stray_in_result(x, w):
        out = np.empty(x.shape, x.dtype)
        np.lib.stride_tricks.as_strided(out.reshape(-1), (out.size + 1,))[-1] = 7
        return np.multiply(x, w, out=out)

    turns = itertools.count()

    def unsteady(x, w):
        return np.nextafter(x * w, np.inf) if next(turns) % 2 else x * w

    assert "changed x" in only_failure(in_place, scale, X, W).message
    assert "after w" in only_failure(stray, scale, X, W).message
    assert "two runs" in only_failure(unsteady, scale, X, W, finite=True).message
    assert "poison" in check(unwritten, scale, X, W).failures[0].message
    assert "that the kernel allocated" in check(stray_in_result, scale, X, W).failures[0].message
    assert "shares its memory" in only_failure(lambda x: x[:], lambda x: x.copy(), X).message


def test_a_kept_result_is_shown_with_the_call_that_it_came_from():
    kept = {}

    def cached(x, w):
        return kept.setdefault(x.shape, x * w).copy()

    def one_buffer(x, w):
        return np.multiply(x, w, out=kept.setdefault(x.shape, np.empty_like(x)))

    assert "earlier call" in only_failure(cached, scale, X, W).remark
    kept.clear()
    assert "overwrote" in only_failure(one_buffer, scale, X, W).message


def test_a_reference_that_works_in_place():
    def reference(x, w):
        x += w

    def kernel(x, w):
        return np.add(w, x, out=x)

    example = X.copy()
    assert check(kernel, reference, example, W, in_process=True).ok
    assert (example == X).all()
    assert "writes to x" in only_failure(lambda x, w: None, reference, X, W).message


def test_a_layout_is_kept_in_the_script():
    def kernel(x):
        return np.tanh(x.ravel("K")).reshape(x.shape)

    failure = only_failure(kernel, lambda x: np.tanh(x), X)
    assert not failure.args[0].flags.c_contiguous and "contiguous=True" in failure.remark


def test_a_crash_or_a_hang_costs_one_call():
    lock = threading.Lock()  # which cannot be pickled

    def crashing(x, w):
        with lock:
            return ctypes.string_at(0) if len(x) == 5 else x * w

    report = check(crashing, scale, X, W)
    assert report.compared > 25 and [f.kind for f in report.failures] == ["crash"]
    assert "SIGSEGV" in report.failures[0].message

    def hanging(x, w):
        return time.sleep(60) if x.shape == (1, 1) else x * w

    report = check(hanging, scale, X, W, timeout=1, count=12, shrink=False)
    assert report.compared > 9 and [f.kind for f in report.failures] == ["hang"]


def test_a_kernel_whose_thread_pool_has_run():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(np.tanh, X).result()
        assert check(lambda x: pool.submit(np.tanh, x).result(), np.tanh, X, timeout=5).ok


def test_declining_and_raising():
    def declining(x, w):
        if x.shape[1] % 4:
            raise NotImplementedError("only multiples of 4")
        return x * w

    def raising(x, w):
        return x.reshape(len(x), x.shape[1] // 4, 4).reshape(x.shape) * w

    report = check(declining, scale, X, W)
    assert report.ok and report.unsupported > 0
    assert only_failure(raising, scale, X, W, raises=ValueError).kind == "refused a valid call"


def test_what_cannot_be_compared_never_passes():
    def declining(x):
        raise NotImplementedError

    with pytest.raises(opforge.BadInput, match=r"reference raises on the example.*ValueError"):
        check(scale, scale, X, X[:, :3])
    with pytest.raises(opforge.BadInput, match=r"returns \(a tensor, a tensor\), but .* a tensor"):
        check(lambda x: (x, x), np.tanh, X)
    with pytest.raises(opforge.BadInput, match="nothing to compare"):
        check(lambda x: None, lambda x: None, X)
    with pytest.raises(opforge.BadInput, match="at least one call"):
        opforge.check(np.tanh, against=np.tanh, examples=[])
    with pytest.raises(opforge.BadInput, match="needs a call to start from"):
        opforge.check(np.tanh, against=np.tanh)
    with pytest.raises(opforge.BadInput, match=r"D is 16"):
        check(scale, scale, X, X[:1, :1].reshape(1), args="x: Float[_, D], w: Float[D]")
    with pytest.raises(AssertionError, match="supports none"):
        assert_matches(declining, np.tanh, X, count=3)
    noisy = check(lambda x: x + np.random.rand(), lambda x: x + np.random.randn(), X)
    assert not noisy.ok and not noisy.failures and "random" in repr(noisy)


def test_a_bound_that_would_pass_zeros_is_inconclusive():
    def reference(x):
        return (x + np.float32(1e7)) - np.float32(1e7)

    report = check(lambda x: x * np.float32(0.95), reference, X)
    assert report.status == "inconclusive" and not report.ok


def test_small_errors_fail_and_another_order_passes():
    def in_a_chain(x):
        return x.cumsum(1, dtype=x.dtype)[:, -1].copy()

    assert check(in_a_chain, lambda x: x.sum(1), X, count=None).ok
    assert check(lambda x: np.exp(x) * np.float32(1.0001), np.exp, X).failures
    assert check(lambda x: np.floor(x + np.float32(0.5)), np.rint, X, count=None).failures
    assert check(lambda x: np.exp(x) * np.float32(1.0001), np.exp, X, rtol=1e-3, atol=1e-30).ok


def test_a_seed_gives_the_same_calls():
    first, again, other = (calls_of(np.tanh, X, seed=seed)[5][0] for seed in (1, 1, 2))
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_assert_matches_tells_options_from_keywords():
    def reference(x, count=1):
        return x * count

    assert assert_matches(scale, scale, X, w=W, count=5).compared == 5
    with pytest.raises(AssertionError, match=r"(?s)count=3.*rerun:"):
        assert_matches(lambda x, count: x * 2, reference, X, count=3)


def test_torch_modules(torch):
    nn, x = torch.nn, torch.randn(6, 8)

    class Mine(nn.Module):
        def __init__(self, theirs):
            super().__init__()
            self.linear, self.norm, self.drop = theirs

        def forward(self, x):
            return self.drop(self.norm(x @ self.linear.weight.T + self.linear.bias))

    reference = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    report = check(Mine(reference), reference, x, in_process=True)
    assert report.ok and "eval mode" in report.notes[0], report
    assert reference.training and not reference[1].num_batches_tracked
    other = check(nn.Linear(8, 8), reference[0], x, count=3)
    assert "load_state_dict" in other.failures[0].remark


def test_torch_closures_in_place_ops_and_bfloat16(torch):
    weight, x = torch.randn(8, 8).bfloat16(), torch.randn(6, 8).bfloat16()
    assert check(lambda x: (x[:, :, None] * weight).sum(1), lambda x: x @ weight, x).ok
    assert check(lambda x: x.add_(x), lambda x: x.mul_(2), x).ok
    low = only_failure(lambda x: x.softmax(1) * 0.96, lambda x: x.softmax(1), x)
    assert low.args[0].dtype == torch.bfloat16


def test_gradients(torch):
    def squared(factor, is_strided=True):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, given):
                flat = given if is_strided else given.as_strided((given.numel(),), (1,))
                return factor * ctx.saved_tensors[0] * flat.view(given.shape)

        return lambda x: Square.apply(x)

    def reference(x):
        return x.square()

    x = torch.randn(3, 5)
    assert check(squared(1), reference, x).ok
    assert check(squared(2), reference, x, gradients=True).ok
    assert "x.grad" in only_failure(squared(1), reference, x, gradients=True).message
    assert only_failure(squared(2, False), reference, x, gradients=True)
    linear = torch.nn.Linear(5, 4)
    frozen = torch.nn.Linear(5, 4)
    frozen.load_state_dict(linear.state_dict())
    frozen.__class__ = type(
        "Frozen", (torch.nn.Linear,), {"forward": lambda s, x: x @ s.weight.T + s.bias.detach()}
    )
    assert "bias.grad" in check(frozen, linear, x, gradients=True, count=2).failures[0].message


@pytest.mark.slow
def test_once_cuda_is_initialised_a_fresh_process_is_used(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)

    def kernel(x):
        is_copy = torch.cuda.is_initialized()
        return ctypes.string_at(0) if x.shape == (1, 1) or is_copy else x + x

    report = check(kernel, lambda x: 2 * x, torch.randn(4, 8), count=12)
    assert report.tally.failed == 1 and report.failures[0].kind == "crash"
    lock = threading.Lock()
    report = check(lambda x: lock and x + x, lambda x: 2 * x, torch.randn(4, 8), count=8)
    assert report.ok and "run in this process" in report.notes[0]


def test_a_c_kernel_whose_openmp_threads_have_run(tmp_path, require_tool):
    (tmp_path / "k.c").write_text(
        "void twice(float *x, float *y, long n) {\n#pragma omp parallel for num_threads(2)\n"
        "for (long i = 0; i < n; i++) y[i] = 2 * x[i]; }"
    )
    build = [require_tool("gcc"), "-fopenmp", "-shared", "-fPIC", "k.c", "-o", "k.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    library = ctypes.CDLL(str(tmp_path / "k.so"))

    def in_c(x):
        x, y = np.ascontiguousarray(x), np.empty(x.shape, x.dtype)
        library.twice(x.ctypes, y.ctypes, ctypes.c_long(x.size))
        return y

    in_c(X)
    assert check(in_c, lambda x: x + x, X, count=10).ok
    assert check(lambda x: x + x, in_c, X, count=10).ok  # which cannot run in float64
    assert check(lambda x: x * np.float32(2.01), in_c, X, count=10).failures


SAMPLE = ["one_pass_variance", "split_k", "half_squares", "ignores_its_weight", "loses_duplicates"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SAMPLE, "triton_unmasked_store", "triton_variance_of_padding"])
def test_a_fault_is_caught_and_its_twin_passes(name, torch):
    if name.startswith("triton") and not importlib.util.find_spec("triton"):
        missing("triton")
    importlib.import_module(f"pairs.{'triton' if name.startswith('triton') else 'torch'}_faults")
    for faulty in (True, False):
        torch.manual_seed(0)
        kernel, reference, example = importlib.import_module("pairs.kit").ENTRIES[name].make(faulty)
        report = check(
            kernel, reference, *example, count=40 if "triton" in name else None, shrink=False
        )
        assert report.status == ("FAIL" if faulty else "ok"), report


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gelu", "layer_norm", "cross_entropy"])
def test_a_decomposition_raises_no_alarm(name, torch):
    module = importlib.import_module("pairs.decompositions")
    function = module.FUNCTIONS[name][0]
    torch.manual_seed(0)
    assert_matches(module.decomposed(function), function, *module.example(name, torch.bfloat16))


@pytest.mark.slow
def test_the_examples_of_the_manual_work(torch, capsys):
    def run(page, count):
        text = (DATA / page).read_text(encoding="utf-8")
        blocks = re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
        exec("\n".join(blocks[:count]), names := {"__name__": "__main__"})
        return names

    run("docs/your-kernel.md", 4)["test_kernel"]()
    assert "FAIL careless against reference" in capsys.readouterr().out
    run("README.md", 1)
    assert "out[0,0] is nan" in capsys.readouterr().out


def test_the_kernel_keeps_the_callers_threads(torch):
    threads, seen = torch.get_num_threads(), set()

    def kernel(x):
        seen.add(torch.get_num_threads())
        return x.flip(1).sum(1)

    torch.set_num_threads(2)
    try:
        assert check(kernel, lambda x: x.sum(1), torch.from_numpy(X), count=4, in_process=True).ok
        assert seen == {2} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
