"""A wrong entry is reported with its file, line, column and cause."""

import pytest
from registries import write

from opforge.core.errors import BadInput, SourceError
from opforge.generator.analyze import analyze

GOOD = """\
ops:
  acme::scale:
    args: "self: Float, weight: Float | None = None, by: float = 2"
    rules: |
      n = self.rank
      out = new(self.shape, self.dtype)
    map: out = self * by
"""

# What to replace, with what, the text that the error points at, and its cause.
MISTAKES = [
    ("self: Float", "self: Flaot", "Flaot", "unknown type 'Flaot'; did you mean 'Float'?"),
    ("self: Float", "self", "self,", "'self' needs a type"),
    ("float = 2", "float = 'a'", "'a'", "cannot be the default of float"),
    ("float = 2", "float = None", 'None"', "add '| None'"),
    ("by: float", "seed: float", "seed", "taken by opforge.call"),
    ("by: float = 2", "by: Dim[slef] = 0", "Dim[", "unknown name 'slef'; did you mean 'self'?"),
    ("weight: Float |", "weight: Float[C] |", "Float[C]", "'C' must first appear"),
    ("    rules", "    rulse", "rulse", "unknown key 'rulse'; did you mean 'rules'?"),
    ("self.rank", "self.rnak", "self.rnak", "a tensor has no 'rnak'; did you mean 'rank'?"),
    ("self.rank", "self.rank +* 2", "* 2", "invalid syntax"),
    ("self.rank", "brodcast(self.shape, [1])", "brodcast", "did you mean 'broadcast'?"),
    ("self.rank", "broadcast(self.shape)", "broadcast", "wrong number of arguments"),
    ("self.rank", "broadcast(self, self)", "broadcast", "expected a list, but this is a tensor"),
    ("self.rank", "weight.rank", "weight.rank", "may be None"),
    ("self.rank", "self.shape + 1", "self.shape + 1", "does not apply to a list and an integer"),
    ("self.rank", "9**9**9", "9**9**9", "does not fit int64"),
    ("self.rank", "__import__('os')", "__import__", "unknown function '__import__'"),
    ("self.rank", "lambda: 1", "lambda", "not part of the rule language"),
    ("self.rank", "[oops for _ in range(3)]", "oops", "unknown name 'oops'"),
    ("self.rank", "-" * 200 + "1", None, "nested at most 100 deep"),
    ("n = self.rank", "for d in self.shape: pass", "for d", "rules have no loops"),
    ("n = self.rank", 'assert by > 0, "by is {yb}"', "yb}", "unknown name 'yb'"),
    ("n = self.rank", "return self", "return", "would never run"),
    ("self.shape, self.dtype", "self.dtype, self.dtype", "self.dtype, s", "expected a list"),
    ("out = new(self.shape, self.dtype)", "m = 1", "n = self", "must make results, as in"),
    ("self * by", "tnah(self)", "tnah", "unknown function 'tnah'; did you mean 'tanh'?"),
    ("self * by", "SUM(self)", "SUM", "belongs in a reduce formula"),
    ("self * by", "self[0]", "self[0]", "subscripts belong in an 'indexed' body"),
    ("map: out = self * by", "matmul: out = MAX(self)", "MAX", "under 'indexed', write 'y[m, n]"),
    ("self * by", "self * weight", "weight\n", "may be None"),
    ("self * by", "out + 1", "out + 1", "read before it is assigned"),
    ("map: out =", "map: result =", "result =", "must assign 'out'"),
    ("map: out = self * by", "copy: {form: self, to: out}", "form", "did you mean 'from'?"),
    ("map: out = self * by", "own: nothing(self)", "nothing", "no templates/c/own/nothing.h"),
    ("map: out = self * by", "own: remap(self)", "remap", "remap takes 9 arguments"),
    ("map: out = self * by", "copy: {from: out, to: self}", "copy", "self, which is neither"),
    ("map: out = self * by", "copy: {from: self, to: positions(self.shape)}", "copy", "neither"),
    ("map: out = self * by", "copy: {from: out, to: out}", "copy", "is being written"),
    ("map: out = self * by", "copy: {from: '[]', to: '[]'}", "[]", "expected a tensor"),
    (
        "map: out = self * by",
        "copy: {from: self, to: flat(out)}",
        "copy",
        "flat(), which is neither",
    ),
    (
        "map: out = self * by",
        "reduce: {over: 0, do: out = ARGMAX(self) + 1}",
        "ARGMAX",
        "by itself",
    ),
    (
        "map: out = self * by",
        "window: {axes: 1, start: o, do: out = PROD(self)}",
        "out =",
        "formula is",
    ),
    (
        "map: out = self * by",
        "window: {axes: 1, start: k, do: out = self}",
        "k,",
        "unknown name 'k'",
    ),
    (
        "map: out = self * by",
        "window: {axes: 1, start: o, count: 2, do: out = self}",
        "2,",
        "not apply",
    ),
    (
        "map: out = self * by",
        "copy: {from: '[flat(self) for _ in range(1)]', to: '[out]'}",
        None,
        "scratch",
    ),
    (
        "map: out = self * by",
        "scatter: {onto: out, from: self, dim: 0, index: self, to: out}",
        None,
        "not yet written",
    ),
    (
        "    map: out = self * by",
        "      y = flip(out, [0])\n    map: out = y",
        None,
        "not yet written",
    ),
    ("by: float = 2", "by: Seed = 2", "by", "'*, seed: Seed'"),
    ("self: Float", "self: Float | int", "Float", "two plain tensor types"),
    ("    map:", "    matmul: out = self\n    map:", "map:", "has both matmul and map; keep one"),
    ("    map:", "    args: x\n    map:", "args: x", "'args' was already given on line 3"),
    ("    map:", "\tmap:", "\tmap", "tab"),
    ("acme::scale", "acme::../scale", "acme::", "is not an op name"),
    ("acme::scale", "cat", "cat", "clashes with aten::cat"),
    ("acme::scale", "Add.tensor", "Add", "clashes with aten::add.Tensor"),
    ("acme::scale", "of_loop::x", "of_", "taken by opforge's own code"),
    ("acme::scale", "a" * 200, "aaa", "at most 120 characters"),
    # The habits of PyTorch, NumPy and C
    ("self: Float", "Tensor self", "self,", "write 'name: Type'"),
    ("self: Float", "self: torch.Tensor", "torch", "as Any, Real and Float do"),
    ("self: Float", "self: float32", "float32", "did you mean 'f32'?"),
    ("self: Float", "self: Float[f32]", "f32", "a dtype comes first"),
    ("Float | None", "Optional[Float]", "Optional", "did you mean 'Float | None'?"),
    ("by: float", "lambda: float", "lambda", "a Python keyword, so choose another name"),
    ("by: float", "f32: float", "f32", "choose another name"),
    ("by: float = 2", "by: float", "by", "reorder them"),
    ("self.rank", "self.ndim", "self.ndim", "did you mean 'rank'?"),
    ("self.rank", "self.numel()", "self.numel", "with no ()"),
    ("self.rank", "sqrt(by)", "sqrt", "work this out in the formula"),
    ("self.rank", "self * 2", "self * 2", "only the formula sees its elements"),
    ("self.rank", "true", "true", "did you mean 'True'?"),
    ("self.rank", "weight == None", "weight ==", "write 'is None'"),
    ("n = self.rank", "assert by > 0 && by < 9", "& by", "write 'and'"),
    ("n = self.rank", "assert (by > 0, 'no')", "assert", "takes no brackets"),
    ("n = self.rank", "assert by > 0, 'é {by:.2f}'", "by:.2f", "takes no format"),
    ("n = self.rank", "assert 'é' == 'è' or oops", "oops", "the names here are self, weight, by"),
    ("new(self.shape, self.dtype)", "empty_like(self)", "empty", "did you mean 'new'?"),
    ("self.shape, self.dtype", "[n / 2], self.dtype", "[n", "divide with //"),
    ("out = self * by", "self * by", "self * by", "write 'out = ' before it"),
    ("self * by", "np.exp(self)", "np.", "write exp(...)"),
    ("self * by", "self.abs()", "self.abs", "write abs(self)"),
    ("self * by", "maximum(self, 0)", "maximum", "did you mean 'max'?"),
    ("self * by", "self ^ 2", "map", "a power is written **"),
    ("self * by", "self @ self", "self @", "write DOT(a, b)"),
    ("self * by", "self[0]", "self[", "name a view in the rules"),
    ("self * by", "0.5f * self", "5f", "with no f"),
    ("self * by", "clamp(self, 0)", "clamp", "clamp(x, low, high)"),
    ("map: out = self * by", "reduce: out = SUM(self)", "reduce", "needs 'over', as in"),
    (
        "map: out = self * by",
        "reduce: {dim: 0, do: out = SUM(self)}",
        "dim",
        "did you mean 'over'?",
    ),
    ("map: out = self * by", "own: mine(self)\n    template: a.j2", "own", "cannot write 'out'"),
    ("    map:", "    template: a.j2\n    map:", "template", "it goes with `own"),
    # YAML's traps
    ('"self: Float, weight: Float | None = None, by: float = 2"', "x: Float", ": Float", "quotes"),
    ('= 2"', "= 2", '"self', "close the quote"),
    ("rules: |", "rules:", "out = new", "unless | follows their key"),
    ("args: ", "args:\xa0", None, "no-break space"),
    ("    args: ", "    doc:\xa0Scales.\n    args: ", None, "line 3 has a no-break space"),
    ("map:", "formula:", "formula", "did you mean 'map'?"),
    ("map: out = self * by", "reduce: {over: 0, do: out = max(SUM(self), 1)}", "1)", "in quotes"),
    ("ops:\n", "", None, "indent an op's entry under 'ops:'"),
    ("    map:", "    doc: !include a\n    map:", "!include", "means nothing here"),
    ("    map:", "    doc: *nothing\n    map:", "*nothing", "no anchor &nothing"),
    ("    map:", "    doc: \x1b\n    map:", "\x1b", "control character"),
    (
        "ops:",
        "version: 2\nnovelty: 1\nops:",
        "2",
        "format version 2, which is newer than version 1",
    ),
    ("ops:", "defs: |\n  def power(a): return a\nops:", "def power", "named 'power', at ops.yaml:"),
]


@pytest.mark.parametrize(("old", "new", "culprit", "cause"), MISTAKES)
def test_mistake_is_located(tmp_path, old, new, culprit, cause):
    text = GOOD.replace(old, new, 1)
    path = write(tmp_path, text)
    with pytest.raises(SourceError) as caught:
        analyze(path)
    assert cause in caught.value.cause
    place = caught.value.location
    assert str(caught.value).startswith(f"{path}:{place.line}:{place.column}: ")
    if culprit:
        assert text.splitlines(True)[place.line - 1][place.column - 1 :].startswith(culprit)


def test_recursion_is_refused(tmp_path):
    text = "defs: |\n  def again(n):\n      return again(n)\n" + GOOD.replace(
        "self.rank", "again(1)"
    )
    with pytest.raises(SourceError, match="no recursion"):
        analyze(write(tmp_path, text))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "1:1: the registry is empty"), (b"ops:\n  caf\xe9: 1", "2:6: this is not UTF-8")],
)
def test_unusable_file(tmp_path, content, cause):
    (tmp_path / "ops.yaml").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        analyze(tmp_path / "ops.yaml")
