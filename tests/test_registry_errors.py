"""A wrong entry is reported with its file, line, column and cause."""

import pytest
from registries import write

from opforge.generator.analyze import analyze
from opforge.generator.errors import BadInput, SourceError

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
    ("out = new(self.shape, self.dtype)", "m = 1", "n = self", "must make results with new"),
    ("self * by", "tnah(self)", "tnah", "unknown function 'tnah'; did you mean 'tanh'?"),
    ("self * by", "SUM(self)", "SUM", "belongs in a reduce formula"),
    ("self * by", "self * weight", "weight\n", "may be None"),
    ("self * by", "out + 1", "out + 1", "read before it is assigned"),
    ("map: out =", "map: result =", "result =", "must assign 'out'"),
    ("map: out = self * by", "copy: {form: self, to: out}", "self, to", "did you mean 'from'?"),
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
    ("    map: out = self * by\n", "", "acme::", "needs exactly one of map, copy"),
    ("    map:", "    args: x\n    map:", "args: x", "'args' was already given on line 3"),
    ("    map:", "\tmap:", "\tmap", "tab"),
    ("acme::scale", "acme::../scale", "acme::", "is not an op name"),
    ("acme::scale", "cat", "cat", "clashes with aten::cat"),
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_registry_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "with space.yaml"
    path.write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert analyze(path).ops[0].schema == analyze(write(tmp_path, GOOD)).ops[0].schema


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"ops: " + b"[" * 100_000, "nested at most"),
        (b"#" * (10 * 2**20 + 1), "larger than 10 MB"),
        (b"ops:\n  caf\xe9: 1", "not UTF-8"),
    ],
    ids=["empty", "deep", "large", "latin-1"],
)
def test_unusable_file(tmp_path, content, cause):
    (tmp_path / "ops.yaml").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        analyze(tmp_path / "ops.yaml")
