import pytest
from registries import write

from opforge.checker.runs.expected_failures import expected_failures, naming_no_op
from opforge.cli.main import main
from opforge.core.paths import DATA, REGISTRY
from opforge.runner.backends import BACKENDS
from opforge.runner.catalog import load_catalog

# The reference of `twice` is wrong for int16 alone.
OPS = """
ops:
  acme::twice:
    args: "x: Integer"
    rules: out = new(x.shape, x.dtype)
    map: out = x + x
    reference: refs.py:twice
"""
REFERENCES = "def twice(x):\n    return 2 * x + (x.dtype == 'int16')\n"
KNOWN = "- {op: twice, dtype: i16, reason: off by one}\n"


@pytest.mark.parametrize(
    "path", sorted((DATA / "tests/xfail").glob("*.yaml")), ids=lambda p: p.stem
)
def test_our_lists_name_only_backends_and_ops_that_exist(path):
    assert path.stem in BACKENDS
    assert naming_no_op(expected_failures(REGISTRY, path.stem), load_catalog().names) == []


@pytest.mark.parametrize(
    ("listed", "status", "said"),
    [
        ("# nothing\n", 1, "FAIL acme::twice on cpu"),
        (KNOWN, 0, "expected to fail"),
        (KNOWN.replace("}", ", problem: crashed}"), 1, "FAIL acme::twice on cpu"),
        (
            KNOWN + "\n- op: 'acme::*'\n  dtype: i8\n  reason: r\n",
            1,
            "passes now; delete line 3 of",
        ),
        (KNOWN + "- {op: twice, dtype: f32, reason: r}", 1, "matches no call; delete line 2 of"),
        (KNOWN + "- {op: thrice, reason: r}", 1, "matches no op; delete line 2 of"),
        ("- {op: twice}", 2, "cpu.yaml:1:3: an expected failure needs its 'reason'"),
        ("- {op: twice, raeson: r}", 2, "did you mean 'reason'?"),
    ],
)
def test_check_follows_the_list(tmp_path, capsys, listed, status, said):
    (tmp_path / "tests/xfail").mkdir(parents=True)
    (tmp_path / "tests/xfail/cpu.yaml").write_text(listed)
    (tmp_path / "refs.py").write_text(REFERENCES)
    assert (
        main(
            ["check", "twice", "-j", "1", "--count", "60", "--registry", str(write(tmp_path, OPS))]
        )
        == status
    )
    assert said in "".join(capsys.readouterr())
