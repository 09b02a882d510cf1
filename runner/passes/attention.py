"""Finds attention in a schedule that is not yet fused: a GEMM, a formula on its result, a softmax
and another GEMM. It goes by their arithmetic, so a softmax may be one op or several."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

from opforge.core import expr as f
from opforge.core.expr import Expr, Formula
from opforge.core.graph import Graph
from opforge.core.layout import Layout
from opforge.core.schedule import Attention, Copy, Node, Schedule
from opforge.core.schema import MAX_RANK
from opforge.core.sizes import is_at_least

from .copies import drop_unread
from .formulas import FLOATS, Builder, Unfit
from .fuse import MAX_STEPS
from .tracing import STORED_AS, Finer, Flow, Tracer, factors_of, formula_of, moved

MOST_OPERANDS = 8  # of the formula, beside the dots
MOST_DEPTH = 1024  # of queries and values, beyond which a panel leaves the cache
FEW_QUERIES = 16  # fewer may fill no vector, and then read keys and values in place
_BETWEEN = range(9, 28)  # queries: too many to go by rows, and too few to repay packing the keys
_CACHED = 1 << 18  # scores; with more, storing them costs more than that packing
_FACTORS = 2.0**-20, 2.0**20  # these can move past a sum without overflow or underflow


def may_attend(program: Graph) -> bool:
    return sum(step.op.schema.family == "matmul" for step in program.steps) > 1


def explanation(node: Attention) -> str:
    *heads, queries, _ = node.queries.shape
    size = f"{math.prod(heads)} x {queries} x {node.keys.shape[-2]}"
    return f"{node.steps[-1]} ends attention, whose {size} scores are never stored whole"


def suits_a_cpu(node: Attention) -> bool:
    *heads, queries, _ = node.queries.shape
    keys, is_grouped = node.keys.shape[-2], node.keys.is_broadcast
    is_cached = not is_at_least(math.prod(heads) * queries * keys, _CACHED)
    if is_cached and queries in _BETWEEN and keys >= 256 and not is_grouped:
        return False
    is_dense = node.keys.strides[-1] == node.values.strides[-1] == 1
    fills_vectors = (is_dense and math.prod(heads) * queries >= 4) or queries >= FEW_QUERIES
    return fills_vectors and node.rounded_to in FLOATS


def find_attention(
    schedule: Schedule, least: int, suits: Callable[[Attention], bool] = suits_a_cpu
) -> None:
    """With fewer than `least` scores, it would not repay compiling."""
    products = [(node, sides) for node in schedule.nodes if (sides := factors_of(node))]
    if len(products) < 2:
        return
    flow, replaced = Flow(schedule), dict[Node, Node | None]()
    passed = set[Node]()
    for node, (weights, _) in products:
        batch = [n for n in weights.shape[:-2] if n > 1]
        while (
            is_at_least(weights.numel, least) and len(batch) + 2 <= MAX_RANK and flow.may_move(node)
        ):
            try:
                match = _Match(flow, node, batch)
            except Finer as finer:
                batch[finer.dim : finer.dim + 1] = batch[finer.dim] // finer.inner, finer.inner
                continue
            except Unfit:
                break
            if suits(match.found) and replaced.keys().isdisjoint(match.absorbed):
                replaced |= {**dict.fromkeys(match.absorbed), node: match.found}
                passed |= match.passed
                flow.note(match.found)
            break
    if replaced:
        schedule.nodes = [new for node in schedule.nodes if (new := replaced.get(node, node))]
        drop_unread(schedule, passed.__contains__)


class _Match:
    """Attention that ends in `second`, with its heads along the dims `batch`. Raises Unfit."""

    def __init__(self, flow: Flow, second: Node, batch: list[int]) -> None:
        self._flow, self._batch = flow, batch
        self._compute = compute = second.steps[0].plan.compute or ""
        weights, values = map(self._by_head, factors_of(second) or ())
        tracer = Tracer(flow, weights.shape, compute)
        scores, rounded_to, is_guarded = _softmax_of(tracer, tracer.value(weights))
        formula = _finished(tracer, scores)
        if tracer.product is None or not _is_bare_product(second, compute):
            raise Unfit
        within = {*tracer.dependent, second}
        made = {layout.buffer for node in tracer.dependent for layout in node.writes()}
        if made & flow.delivered or any(flow.readers[buffer] - within for buffer in made):
            raise Unfit  # the scores are needed whole
        queries, keys = map(self._by_head, factors_of(tracer.product) or ())
        (queries, query_factor), (keys, key_factor) = map(self._source, (queries, _turned(keys)))
        values, _ = self._source(values, takes_factor=False)
        out, copies = self._target(self._by_head(second.writes()[0]))
        self.absorbed, self.passed = [*tracer.dependent, *copies], tracer.passed
        steps = [step for node in [*tracer.dependent, second] for step in node.steps]
        factors = query_factor, key_factor
        self.found = Attention(
            steps, out, queries, keys, values, factors, formula, rounded_to, is_guarded
        )
        is_deep = max(queries.shape[-1], values.shape[-1]) > MOST_DEPTH
        if is_deep or any(x.buffer in made for x in self.found.reads()):
            raise Unfit

    def _by_head(self, layout: Layout) -> Layout:
        shape = [*self._batch, *layout.shape[-2:]]
        whole = Layout.new(layout.shape, layout.dtype)
        if whole.numel != math.prod(shape):
            raise Unfit
        return moved(layout, whole, whole.as_row_major(shape))

    def _source(self, layout: Layout, takes_factor: bool = True) -> tuple[Layout, float]:
        """Where it lay before it was copied, widened or multiplied by a number."""
        factor, compute, floats = 1.0, self._compute, STORED_AS[self._compute]
        with contextlib.suppress(Unfit):
            while node := self._flow.maker(layout.buffer):
                formula = formula_of(node, compute)
                source, by = _scaled_operand(formula, compute)
                is_exact = layout.dtype == compute or (by == 1 and source.dtype == layout.dtype)
                may_scale = takes_factor and factor == 1 and _FACTORS[0] <= abs(by) <= _FACTORS[1]
                if source.dtype not in floats or not is_exact or not (by == 1 or may_scale):
                    break
                layout, factor = moved(source, formula.outputs[0].tensor, layout), factor * by
        return layout, factor

    def _target(self, out: Layout) -> tuple[Layout, list[Node]]:
        """Where copies and casts would take the result, and those."""
        copies, compute = list[Node](), self._compute
        with contextlib.suppress(Unfit):
            while out.buffer not in self._flow.delivered:
                copy, *others = self._flow.readers[out.buffer] or [None]
                if others or not isinstance(copy, Copy) or copy.source.shape != copy.target.shape:
                    break
                source, target = copy.source, copy.target
                is_float = target.dtype in STORED_AS[compute]
                rounds_once = is_float and out.dtype in (compute, target.dtype)
                if not (rounds_once and source.is_whole and self._flow.maker(target.buffer)):
                    break
                if (seen := moved(target, source, out)).strides[-1] != out.strides[-1]:
                    break
                out, copies = seen, [*copies, copy]
        return out, copies


def _turned(layout: Layout) -> Layout:
    rank = len(layout.shape)
    return layout.permuted([*range(rank - 2), rank - 1, rank - 2])


def _is_bare_product(node: Node, compute: str) -> bool:
    sums = Layout.new(node.writes()[0].shape, compute)
    return _scaled_operand(formula_of(node, compute, sums), compute) == (sums, 1)


def _scaled_operand(formula: Formula, compute: str) -> tuple[Layout, float]:
    """Its only operand, and the number that it multiplies that by. Raises Unfit for any other."""
    if len(formula.operands) != 1 or formula.reduces:
        raise Unfit
    builder, layout = Builder(compute), formula.operands[0].tensor
    (value,) = builder.inline_bound(formula, builder.load, formula.outputs)
    if value == (operand := builder.load(layout)):
        return layout, 1
    for _, number in formula.uniforms:
        by = builder.uniform(number)
        if value in (builder.apply("mul", operand, by), builder.apply("mul", by, operand)):
            return layout, number
    raise Unfit


def _softmax_of(tracer: Tracer, weights: Expr) -> tuple[Expr, str, bool]:
    """The scores, the dtype that their softmax is rounded to, and whether it has the guard."""
    roundings, guard, narrower = set(), None, STORED_AS[tracer.compute][1:]
    while True:
        if narrow := [name for name in narrower if tracer.arguments(weights, f.ROUND_TO + name)]:
            roundings.add(narrow[0])
            (weights,) = tracer.arguments(weights, f.ROUND_TO + narrow[0])
        elif guard is None and (chosen := tracer.arguments(weights, "select")):
            guard, zero, weights = chosen
            if tracer.number(zero) != 0:
                raise Unfit
        else:
            break
    power, total = _quotient(tracer, weights)
    scores, top = _parts(tracer, _parts(tracer, power, "exp")[0], "sub")
    if _parts(tracer, total, "SUM") != (power,) or _parts(tracer, top, "MAX") != (scores,):
        raise Unfit
    if len(roundings) > 1 or (guard and not _is_all_masked(tracer, guard, scores)):
        raise Unfit
    return scores, roundings.pop() if roundings else tracer.compute, guard is not None


def _parts(tracer: Tracer, value: Expr, *names: str) -> tuple[Expr, ...]:
    """The arguments of the last of these functions, where each is the first argument of the one
    before."""
    parts: tuple[Expr, ...] = (value,)
    for name in names:
        if not (parts := tracer.arguments(parts[0], name)):
            raise Unfit
    return parts


def _quotient(tracer: Tracer, value: Expr) -> tuple[Expr, ...]:
    if parts := tracer.arguments(value, "div") or tracer.arguments(value, "divide"):
        return parts
    dividend, reciprocal = _parts(tracer, value, "mul")
    one, divisor = _parts(tracer, reciprocal, "div")
    if tracer.number(one) != 1:
        raise Unfit
    return dividend, divisor


def _is_all_masked(tracer: Tracer, test: Expr, scores: Expr) -> bool:
    """Whether it is `not any(not (scores == -inf))`."""
    most, zero = _parts(tracer, test, "not", "gt")
    tested, lowest = _parts(tracer, most, "MAX", "number", "not", "eq")
    return tested == scores and (tracer.number(zero), tracer.number(lowest)) == (0, -math.inf)


def _finished(tracer: Tracer, scores: Expr) -> Formula:
    """The kernel reads every operand as a real."""
    formula = tracer.finish({tracer.dots: scores}, first=tracer.dots)
    fits = len(formula.operands) <= 1 + MOST_OPERANDS and len(formula.steps) <= MAX_STEPS
    if formula.reduces or not fits or [x.tensor for x in formula.operands[:1]] != [tracer.dots]:
        raise Unfit
    return replace(formula, operands=tuple(replace(x, is_truth=False) for x in formula.operands))
