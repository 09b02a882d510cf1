"""`bench`: times one call, a workload or a program, beside other libraries."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opforge.checker.adapters import NamedCallable, is_compiled, require_impl
from opforge.checker.adapters.function import locate
from opforge.checker.arguments.calls import COPIES_TO_CHECK, Args, call_of, words_of
from opforge.checker.arguments.programs import prepare_with_inputs
from opforge.checker.bench import program, workloads
from opforge.checker.bench.baseline import Baseline, read_baseline
from opforge.checker.bench.engines.table import ENGINES
from opforge.checker.bench.library import Setup
from opforge.checker.bench.measure import TURNS, measure, peers_named
from opforge.checker.bench.narrowing import require_avx2
from opforge.checker.bench.plot import as_svg
from opforge.checker.bench.report import as_csv, as_fields
from opforge.checker.bench.subject import Subject
from opforge.checker.bench.worker import PEERS
from opforge.checker.bench.workloads import Workload
from opforge.core.errors import BadInput, OpError, Unsupported, did_you_mean
from opforge.core.spelling import counted, option
from opforge.core.system.atomic import replacing, require_writable
from opforge.core.system.settings import MAX_THREADS, thread_count
from opforge.runner.backends import get_backend
from opforge.runner.backends.cpu.toolchain import cpu_model
from opforge.runner.catalog import Catalog
from opforge.runner.frontends.pt2 import is_model

from . import parameters
from .observer import SILENT, Observer
from .parameters import Impl, Names, PathLike

if TYPE_CHECKING:
    from opforge.runner.backends.vulkan.host import Device

    from .pair_report import PairBenchReport

_ON_DEVICE = ("vulkan", "vulkan-texture")


@dataclass
class BenchReport:
    kind: str  # "calls", "program", or "device" for Vulkan's timestamps
    avx2: bool = False
    device: Device | None = None
    measurements: list[Any] = field(default_factory=list)  # for each workload and thread count

    @property
    def failures(self) -> list[str]:
        """The wrong results, for which nothing was timed."""
        return [failure for measured in self.measurements for failure in measured.failures]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    @property
    def cpu(self) -> str:
        return cpu_model() + " limited to AVX2" * self.avx2

    def as_dict(self) -> dict[str, Any]:
        """What `opforge bench --json` prints."""
        if device := self.device:
            from opforge.checker.bench.device import TARGET_SHARE, warnings_about

            return {
                "device": {"name": device.name, "kind": device.kind, "driver": device.driver},
                "warnings": warnings_about(device),
                "target_copy_share": TARGET_SHARE,
                "measurements": [*map(asdict, self.measurements)],
            }
        fields = program.as_fields if self.kind == "program" else as_fields
        return fields(self.measurements, cpu_model(), self.avx2)


def bench(
    catalog: Catalog,
    /,
    subject: PathLike | Sequence[PathLike] | Impl | None = None,
    args: Args | None = None,
    *,
    against: Names | Impl | None = None,
    impl: Impl | None = None,
    tensors: str | None = None,
    examples: Any = None,
    fixed: Names | None = None,
    contiguous: bool = False,
    finite: bool = False,
    device: str | None = None,
    backend: str = "cpu",
    threads: int | Iterable[int] | None = None,
    ops: Names | None = None,
    turns: int = TURNS,
    avx2: bool = False,
    baseline: PathLike | None = None,
    save: PathLike | None = None,
    csv: PathLike | None = None,
    plot: PathLike | None = None,
    seed: int = 0,
    observer: Observer = SILENT,
) -> BenchReport | PairBenchReport:
    """Times a call, a program, a model or workloads beside other libraries, once checked.

    `subject` and `args` are as for `run`, or `subject` names workloads. `against` is among "torch",
    "numpy", "executorch" and "xnnpack"; for a model, "torch", "onnxruntime", "openvino" and
    "xnnpack"; or "all" or "none". `impl` is timed as well; each library has a process to itself, so
    a callable must be one that can be pickled. The rest are the options of `opforge bench`.

    `bench(kernel, against=reference, examples=[...])` checks the pair as `check` does, and then
    times both on each example.
    """
    parameters.require_integer("turns", turns, 1, 1000)
    parameters.require_integer("seed", seed, 0)
    if parameters.is_pair(subject, impl, against, examples):
        from . import pairs

        of_ops = {"ops": ops, "baseline": baseline, "csv": csv, "plot": plot, "save": save}
        of_ops |= {"avx2": avx2 or None, "backend": None if backend == "cpu" else backend}  # type: ignore[dict-item]
        parameters.refuse_given(
            {option(key, "--op" * (key == "ops")): value for key, value in of_ops.items()},
            "is for timing ops, not a kernel against a reference function",
        )
        count, *more = parameters.listed("threads", threads) or [None]
        if count is not None:
            parameters.require_integer("threads", threads if more else count, 1, MAX_THREADS)
        kernel = parameters.kernel_of(subject, impl, against)
        request = pairs.Request(kernel, against, examples, tensors, device, args, fixed)
        options = pairs.Options(seed, contiguous=contiguous, finite=finite)
        return pairs.bench_pair(request, options, turns, count, observer)

    of_pairs = {"fixed": fixed, "contiguous": contiguous, "finite": finite, "device": device}
    parameters.refuse_given(
        {option(key): value or None for key, value in of_pairs.items()},
        f"is for a kernel and a reference function, with {option('examples', '--example')}",
    )
    names = [parameters.text_of("subject", s) for s in parameters.listed("subject", subject)]
    named = None if against is None else ",".join(parameters.names_of("against", against or "none"))
    patterns = parameters.names_of("ops", ops, commas=True)
    outputs = {"save": save, "csv": csv, "plot": plot}
    files = {k: parameters.path_of(k, path) for k, path in outputs.items() if path is not None}
    is_program = len(names) == 1 and (names[0].lower().endswith(".ops") or is_model(names[0]))
    is_beside_peers = named or threads or impl or baseline or files or avx2 or is_program
    if backend in _ON_DEVICE and not is_beside_peers:
        from opforge.checker.bench.device import measure_on_device
        from opforge.runner.backends.vulkan.host import open_device

        if names or patterns:
            chosen = _workloads(catalog, names, args, patterns, seed)
        else:
            chosen = [workloads.shader_suite(catalog, seed)]
        opened = open_device()
        timed = (measure_on_device(opened, workload, observer.track) for workload in chosen)
        return _gathered(BenchReport("device", device=opened), timed, {}, observer)

    counts = list(dict.fromkeys(parameters.listed("threads", threads) or [thread_count()]))
    for count in counts:
        parameters.require_integer("threads", count, 1, MAX_THREADS)
    get_backend(backend)
    if avx2:
        require_avx2()
    for path in files.values():
        require_writable(path)
    registry = str(catalog.parts[-1].registry) if catalog.registry else None
    setups = [Setup(int(count), backend, registry, avx2) for count in counts]
    (own,) = parameters.with_tensors(tensors, parameters.impl_name(impl))
    if isinstance(own, NamedCallable) and not own.pickled:
        raise BadInput(f"impl is timed in a process of its own, but {own} cannot be pickled")

    if is_program:
        unfit = {option("ops", "--op"): ops, option("baseline"): baseline}
        unfit |= {option("tensors"): tensors, option("csv"): csv, option("plot"): plot}
        parameters.refuse_given(unfit, f"is for calls and workloads, but {names[0]} is a program")
        path = Path(names[0])
        peers = _peers_of_program(path, named, own)
        prepared, arrays = prepare_with_inputs(path, catalog, args, False, seed, observer.note)
        graph = prepared.folded
        inputs = {tensor.name: array for tensor, array in zip(graph.inputs, arrays, strict=True)}
        what = Subject(path, seed, inputs, frozenset(t.name for t in graph.written_inputs()))
        runs = (
            program.measure_program(graph, what, s, peers, observer.track, turns) for s in setups
        )
        return _gathered(BenchReport("program", avx2), runs, files, observer)

    if "plot" in files and files["plot"].suffix.lower() != ".svg":
        raise BadInput(f"{option('plot')} draws SVG, so its file must end in .svg, unlike {plot}")
    earlier = read_baseline(parameters.path_of("baseline", baseline)) if baseline else None
    chosen = _workloads(catalog, names, args, patterns, seed)
    peers = _peers(named, own, chosen)
    if plot and not (peers or earlier):
        raise BadInput(f"{option('plot')} draws ratios, so it needs a peer or a baseline")
    if earlier:
        _require_overlap(earlier, chosen, backend, counts)
        if earlier.cpu != cpu_model():
            observer.note(f"{baseline} was measured on another CPU: {earlier.cpu}")

    def measurements() -> Iterator[object]:
        for workload, setup in itertools.product(chosen, setups):
            measured = measure(workload, setup, peers, observer.track, turns)
            if earlier:
                earlier.apply_to(measured)
            yield measured

    return _gathered(BenchReport("calls", avx2), measurements(), files, observer)


_FORMATS: dict[str, Callable[[BenchReport], str]] = {
    "save": lambda report: json.dumps(report.as_dict(), indent=2) + "\n",
    "csv": lambda report: as_csv(report.measurements),
    "plot": lambda report: as_svg(report.measurements, report.cpu),
}


def _gathered(
    report: BenchReport, measurements: Iterable[object], files: dict[str, Path], observer: Observer
) -> BenchReport:
    """The files are written only if every result was right."""
    for measured in measurements:
        report.measurements.append(measured)
        observer.reported(report, is_whole=False)
    observer.reported(report, is_whole=True)
    for kind, path in files.items() if report.ok else ():
        with replacing(path) as stream:
            stream.write(_FORMATS[kind](report).encode(errors="replace"))
    return report


def _peers(against: str | None, impl: str | None, chosen: list[Workload]) -> list[str]:
    peers = peers_named("torch,numpy" if against is None else against)
    if impl is None:
        return peers
    if is_compiled(impl):
        require_impl(impl)
    elif impl not in PEERS:
        if not isinstance(impl, NamedCallable):
            locate(impl)
        ops = {item.op.schema.name for workload in chosen for item in workload.items}
        if len(ops) > 1:
            cause = f"is one op, but there are {len(ops)}; pick with {option('ops', '--op')}"
            raise BadInput(f"{option('impl')} {impl} {cause}")
    return list(dict.fromkeys([impl, *peers]))


def _peers_of_program(path: Path, against: str | None, impl: str | None) -> list[str]:
    known = ["torch", *ENGINES] if is_model(path) else ["torch"]
    peers = peers_named("torch" if against is None else against, known)
    for name in (peer for peer in peers if peer in ENGINES and against != "all"):
        try:
            ENGINES[name].require_installed()
        except Unsupported as error:
            raise Unsupported(f"cannot time {name}: {error}") from None
    if impl and not isinstance(impl, NamedCallable):
        locate(impl)
    return [*peers, *filter(None, [impl])]


def _require_overlap(
    baseline: Baseline, chosen: list[Workload], backend: str, thread_counts: list[int]
) -> None:
    for workload, count in itertools.product(chosen, thread_counts):
        if baseline.covers((workload.name, backend, count), (i.label for i in workload.items)):
            return
    held = [f"{name} on {on}, {counted(n, 'thread')}" for name, on, n in baseline.seconds]
    raise BadInput(f"{baseline.path} has none of these calls; it has {'; '.join(held) or 'none'}")


def _workloads(
    catalog: Catalog, names: list[str], args: Args | None, patterns: list[str], seed: int
) -> list[Workload]:
    built_in, picker = workloads.built_in_names(), option("ops", "--op")
    if not names or workloads.is_workload(names[0]):
        if (words := words_of(args)) is None:
            raise BadInput("args is for one call or a program, but subject is a workload")
        names = names + words or [name for name in built_in if name not in workloads.SUITES]
        if strays := [name for name in names if not workloads.is_workload(name)]:
            raise BadInput(f"the workload {names[0]} takes no arguments, but got '{strays[0]}'")
        kept = {op.schema.name for op in catalog.select(patterns)} if patterns else None
        loaded = [workloads.load_workload(catalog, name, seed, kept) for name in names]
        if not any(workload.items for workload in loaded):
            raise BadInput(f"no call in {', '.join(names)} matches {picker} {','.join(patterns)}")
        return [workload for workload in loaded if workload.items]
    if len(names) > 1:
        raise BadInput(f"subject may list only workloads, and '{names[0]}' is none")
    if patterns:
        raise BadInput(f"{picker} picks among a workload's calls, but one call was given")
    try:
        catalog.overloads(names[0])
    except OpError as error:
        if hint := did_you_mean(names[0], built_in):
            raise BadInput(f"unknown op or workload '{names[0]}'{hint}") from error
        raise
    return [workloads.single_call(*call_of(catalog, names[0], args, seed, COPIES_TO_CHECK))]
