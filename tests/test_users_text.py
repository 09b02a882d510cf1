"""Names, docs and messages stay text in the terminal, in a shell line, in a plot and in a table."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from opforge.checker.bench.figures import Measurement, Row
from opforge.checker.bench.plot import as_svg
from opforge.checker.bench.report import as_csv
from opforge.cli.main import main

ODD = "[bold]\x1b]0;title\x07\x9b2J\r\u202e%s é"
ESCAPED = r"[bold]\x1b]0;title\x07\x9b2J\r\u202e%s é"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_only_our_own_colours_reach_the_terminal(monkeypatch):
    entry = {"doc": ODD, "args": "x: Float", "map": "out = x"}
    entry["rules"] = "out = new(x.shape, x.dtype)"
    Path("ops.yaml").write_text(json.dumps({"ops": {"acme::same": entry}}))
    np.savez("d.npz", **{ODD: np.ones(1), "b": np.ones(1)})
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    for words in (
        ["list", "same", "--registry", "ops.yaml"],
        ["show", "same", "--registry", "ops.yaml"],
        ["run", "neg", "d.npz"],
        ["run", "neg", f"{ODD}.npy", "--debug"],
        ["run", "neg", "2", "--backend", "reference", "--save", f"{ODD}.npy"],
    ):
        terminal = Terminal()
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setattr(sys, "stderr", terminal)
        main(words)
        plain = re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue())
        assert ESCAPED[:26] in plain and plain.replace("\n", "").isprintable(), words


def test_a_tensors_name_cannot_add_a_line(capsys):
    np.savez("d.npz", **{"a\nok neg on cpu": np.ones(1), "$(b)": np.ones(1)})
    assert main(["run", "neg", "d.npz"]) == 2
    assert capsys.readouterr().err == (
        r"error: d.npz: it holds a\nok neg on cpu, $(b); name one, as in 'd.npz:a\nok neg on cpu'"
        "\n"
    )


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])  # the latter under LC_ALL=C
def test_a_terminal_that_knows_only_ascii(monkeypatch, errors):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", errors))
    assert main(["run", "neg", "2", "--backend", "reference", "--save", "é.npy"]) == 0
    assert rb"saved out to \xe9.npy" in sys.stdout.buffer.getvalue()


def test_a_shell_reads_the_rerun_line_back_to_the_same_words(capsys):
    name = 'a b\'; echo $(echo c) `echo d` "e" *>f #.npy'
    np.save(name, np.ones(2, np.float32))
    words = ["run", "neg", name, "--backend", "reference", "--expect", name]
    assert main(words) == 1
    line = capsys.readouterr().out.rpartition("rerun: ")[2]
    script = f"opforge() {{ printf '%s\\n' \"$@\"; }}; {line}"
    assert subprocess.check_output(["sh", "-c", script], text=True).splitlines() == words


def measured(text):
    row = Row(text, 1, 1, False, seconds={"opforge": 1.0, text: 2.0}, skipped={"numpy": text})
    return [Measurement(text, "cpu", 1, versions={"opforge": "", text: ""}, rows=[row])]


def test_text_adds_nothing_to_a_plot():
    text = '</text><script a="b">&c; ]]>\0'
    plain, odd = (ElementTree.fromstring(as_svg(measured(t), t)) for t in ("plain", text))
    assert [node.tag for node in odd.iter()] == [node.tag for node in plain.iter()]
    assert text[:-1] in [node.text for node in odd.iter()]


@pytest.mark.parametrize(
    "text, cell",
    [
        *((f"{start}SUM(A1)", f"'{start}SUM(A1)") for start in "=+-@"),
        ("\t=1", "' =1"),
        ('a,"b"\r\n=1;=2', 'a,"b"  =1;\'=2'),
        ("sum 2x3 [-1]", "sum 2x3 [-1]"),
    ],
)
def test_no_cell_is_a_formula(text, cell):
    _, timed, skipped = csv.DictReader(as_csv(measured(text)).splitlines())
    assert [timed["workload"], timed["call"], timed["library"], skipped["skipped"]] == [cell] * 4
