"""Mistakes in a `compose` body, each with its place."""

import textwrap

import pytest
from registries import write

from opforge.core.errors import SourceError
from opforge.generator.analyze import analyze

ENTRY = """\
ops:
  acme::op:
    args: "x: Float[M, N], state: Mut[Float[M, N]], ids: Index[K], n: int, bias: Float | None"
    rules: |
      out = new(x.shape, x.dtype)
      turned = permute(state, [1, 0])
    compose: |
{steps}
  acme::back:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    compose: out = {callee}
  acme::theirs: {{args: "x: Float", rules: "out = new(x.shape, x.dtype)"}}
  acme::neg: {{args: "x: Float", rules: "out = new(x.shape, x.dtype)", compose: out = neg(x)}}
"""
# The steps, the text that the error points at, and its words.
MISTAKES = [
    ("out = rellu(x)", "rellu", "there is no op 'rellu'; did you mean 'relu'?"),
    ("out = relu(y)", "y)", "unknown name 'y'"),
    ("out = relu(x, 1)", "relu", "takes at most 1 arguments by position (self), but got 2"),
    ("out = mm(x)", "mm", "the argument 'mat2: Real[K, N]' is missing"),
    ("out = _softmax(x, 1.5, False)", "1.5", "for 'dim: Dim[self]', expected an integer"),
    ("out = gelu(x, approximate='tan')", "'tan'", "'tan' is none of 'none', 'tanh'"),
    ("out = gelu(x, aproximate='tanh')", "'tanh'", "did you mean 'approximate'?"),
    ("out = add(x, [1])", "add", "fit none of its overloads:\n  add.Tensor: for 'other"),
    ("out = mul.Tensor(x, bias)", "bias", "a tensor that may be None"),
    ("out = neg(x)", "neg", "could mean aten.neg or acme.neg"),
    ("out = x + x", "x + x", "call an op, such as add(a, b)"),
    ("out = x.relu()", "x.relu", "as in relu(x)"),
    ("out = relu(x) if x else x", "x else", "for elements, call where(c, a, b)"),
    ("y = relu(x)", "y =", "no step gives the result 'out'"),
    ("out = relu(out)", "relu", "looks into out, which is not yet written"),
    ("out = topk(x, 1)", "out = topk", "'out' is one tensor, but this gives several"),
    ("out = topk(x, 1)[2]", "topk", "it has only 2 results"),
    ("out = x\nrelu(x)", "relu", "result is not used"),
    ("out = x\nreturn out", "return", "assign each result"),
    ("out = x\nassert n > 0", "assert", "belongs under 'rules'"),
    ("out = copy_(x, state)", "copy_", "must be a whole Mut argument"),
    ("out = x\ncopy_(turned, x)", "copy_", "must be a whole Mut argument"),
    ("copy_(state, x)\nout = embedding(turned, ids)", "embedding", "make this view of it here"),
    ("out = rand(x.shape)", "rand", "it needs seed=seed"),
    ("out = add(x, ids.data[0])", "out = add", "steps cannot read .data"),
    ("out = theirs(x)", "theirs(x)", "theirs has no body"),
    ("out = op(x, state, ids, n, None)", "op(x", "acme::op calls acme::op, and steps have no"),
]


def error_of(folder, steps, callee="relu(x)"):
    text = ENTRY.format(steps=textwrap.indent(steps, " " * 6), callee=callee)
    with pytest.raises(SourceError) as raised:
        analyze(write(folder, text))
    place = raised.value.location
    return text.split("\n")[place.line - 1][place.column - 1 :], raised.value.cause


@pytest.mark.parametrize(("steps", "blamed", "words"), MISTAKES)
def test_a_mistake_has_its_place_and_its_cause(tmp_path, steps, blamed, words):
    pointed, cause = error_of(tmp_path, steps)
    assert words in cause and cause.startswith("acme::op: ")
    assert pointed.startswith(blamed)


def test_a_circle_is_named_where_it_closes(tmp_path):
    pointed, cause = error_of(tmp_path, "out = back(x)", "op(x, clone(x), arange(1), 1, None)")
    assert pointed.startswith("op(x")
    assert cause.startswith("acme::back: acme::op calls acme::back calls acme::op")


def test_steps_that_double_at_each_level_meet_a_limit(tmp_path):
    head = '{args: "x: Float", rules: "out = new(x.shape, x.dtype)", compose: "out = '
    lines = [f'  a::f{n + 1}: {head}f{n}(f{n}(x))"}}' for n in range(40)]
    with pytest.raises(SourceError, match=r"at most 10,000 steps"):
        analyze(write(tmp_path, "\n".join(["ops:", f'  a::f0: {head}relu(x)"}}', *lines])))
