"""Registries and programs as people save them, and as they should never be."""

import json
import textwrap
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import yaml
from registries import load, write

import opforge
from opforge.cli.main import main
from opforge.core.paths import DATA, REGISTRY
from opforge.generator.analyze import analyze
from opforge.generator.registry.json_schema import json_schema
from opforge.generator.registry.load import load as read
from opforge.testing import working_backend

FAST = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
CLEAN = """\
ops:
  acme::scale:
    doc: Scales ½.
    args: "x: Float, by: float = 1e-5, on: bool = False"
    rules: |
      assert by > 0, "{by=} is not positive"

      out = new(x.shape, x.dtype)
    reduce: {over: "[0, 1]", do: out = SUM(x) * (by if on else 1)}
"""
PROGRAM = "def main(x: f32[2]):\n    y = add(x, 1e-5)\n\n    return mul(y, \\\n        2)\n"

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "comments": lambda text: f"# é\n\n{text}# end".replace(":\n", ":  # why\n").encode(),
}
TYPED = {
    "document marks": f"---\n{CLEAN}...\n",
    "version": f"version: 1\n{CLEAN}",
    "bare list": CLEAN.replace('"[0, 1]"', "[0, 1]"),
    "no": CLEAN.replace("False", "no"),
    "f-string": CLEAN.replace('"{by=} is', 'f"by {by} is'),
    ".default": CLEAN.replace("::scale", "::scale.default"),
    "json": json.dumps(yaml.safe_load(CLEAN)),
    "merge": (
        CLEAN.replace("ops:", "x-shared:").replace("acme::scale:", "a: &a").replace("½", "it")
        + "  b: &b {args: ''}\nops:\n  acme::scale:\n    <<: [*a, *b]\n    doc: Scales ½.\n"
    ),
}


def meaning(path):
    (op,) = analyze(path).ops
    messages = [
        "".join(part for part in statement.message if isinstance(part, str))
        for each in op.rules
        for statement in getattr(each, "then", ())
    ]
    return replace(op.schema, entry="", rules=""), op.kernel, len(op.rules), messages


@pytest.mark.parametrize("form", [*SAVED, *TYPED])
def test_a_registry_means_the_same(tmp_path, form):
    path = tmp_path / "with space.yaml"
    path.write_bytes(SAVED[form](CLEAN) if form in SAVED else TYPED[form].encode())
    assert meaning(path) == meaning(write(tmp_path, CLEAN))


@pytest.mark.parametrize("form", SAVED)
def test_a_program_means_the_same(tmp_path, form):
    path = tmp_path / "with space.ops"
    path.write_bytes(SAVED[form](PROGRAM))
    result = opforge.program(path, backend="reference")(np.zeros(2, np.float32))
    assert result.tolist() == [np.float32(2e-5)] * 2


def test_yamls_special_words_stay_words(tmp_path):
    text = CLEAN.replace("acme::scale", "on").replace("Scales ½.", "no")
    schema = analyze(write(tmp_path, text)).ops[0].schema
    assert (schema.name, schema.doc, schema.params[1].default) == ("aten::on", "no", 1e-5)


def test_an_entry_is_shown_with_its_aliases_resolved(tmp_path):
    for path in REGISTRY, write(tmp_path, TYPED["merge"]):
        written = yaml.load(path.read_bytes(), FAST)["ops"]
        for entry in read(path).entries:
            ((name, body),) = yaml.load(entry.text + "\n", FAST).items()
            assert body == written[name]


def test_the_json_schema_agrees_with_the_loader():
    validator = jsonschema.Draft7Validator(json.loads(json_schema()))
    validator.check_schema(validator.schema)
    files = (REGISTRY, DATA / "examples" / "ops.yaml")
    for text in (*(path.read_bytes() for path in files), *TYPED.values()):
        validator.validate(yaml.load(text, FAST))
    wrong = {
        "rules:": "rulse:",
        "over:": "dim:",
        "doc:": "map:",
        "::": ":",
        "ops:": "version: 2\nops:",
    }
    for old, new in wrong.items():
        assert not validator.is_valid(yaml.safe_load(CLEAN.replace(old, new, 1))), new


def entry(rules="n = 1", formula="x", defs=""):
    text = f"defs: |\n{textwrap.indent(defs, '  ')}\n" if defs else ""
    text += "ops:\n  acme::op:\n    args: 'x: Float, k: int'\n    rules: |\n"
    rules = textwrap.indent(f"{rules}\nout = new(x.shape, x.dtype)", " " * 6)
    return f"{text}{rules}\n    map: out = {formula}\n"


def nested(form, inner, times):
    for _ in range(times):
        inner = form.format(inner)
    return inner


def fanning_defs(count, width):
    calls = (" + ".join([f"f{n}(a)"] * width) for n in range(count))
    bodies = enumerate(["a + 1", *calls])
    return "".join(f"def f{n}(a):\n    return {body}\n" for n, body in bodies)


def doubling_aliases(form):
    lines = (f"x-{n + 1}: &a{n + 1} {form.format(f'*a{n}')}\n" for n in range(60))
    return f"x-0: &a0 {{a: b}}\n{''.join(lines)}{entry()}"


PARTS = "20,000 parts (a limit)"
OVERSIZED = {
    "size": (lambda: entry() + "#" * (10 << 20), "10 MB (a limit)"),
    "yaml depth": (lambda: "ops: " + "[" * 100_000, "20 deep (a limit)"),
    "aliases": (lambda: doubling_aliases("[{0}, {0}]"), "aliases may stand for at most 10 MB"),
    "merges": (lambda: doubling_aliases("{{<<: [{0}, {0}]}}"), "aliases may stand for at most"),
    "cycle": (lambda: "ops: &a {b: *a}", "inside its own anchor"),
    "long code": (lambda: entry("n = [" + "1," * 2_000_000 + "]"), "100,000 characters (a limit)"),
    "brackets": (lambda: entry("n = " + nested("({})", "1", 5000)), "100 deep (a limit)"),
    "long sum": (lambda: entry(formula="x" + "+x" * 20_000), "100 deep (a limit)"),
    "long and": (lambda: entry("assert k > 0" + " and k > 0" * 5000), "180 levels (a limit)"),
    "long or": (lambda: entry(formula="x" + " or x" * 5000), "180 levels (a limit)"),
    "elifs": (lambda: entry("if k > 0: n = 1" + "\nelif k > 0: n = 1" * 90), "50 deep (a limit)"),
    "tower": (lambda: entry("n = 9**9**9"), "int64 (a limit)"),
    "digits": (lambda: entry("n = " + "9" * 5000), "int64 (a limit)"),
    "squares": (lambda: entry(formula=nested("({})**2", "x", 60)), PARTS),
    "chains": (lambda: entry("n = " + nested("(0 < {} < 2)", "k", 60)), PARTS),
    "lists": (lambda: entry("a = [x]" + "\na = a + a" * 60), PARTS),
    "one name": (lambda: entry("k = k + 1\n" * 5000), PARTS),
    "loops": (lambda: entry("n = sum(1" + " for _ in range(k)" * 30 + ")"), "6 deep (a limit)"),
    "defs": (lambda: entry("n = f14(k)", defs=fanning_defs(14, 9)), PARTS),
    "deep defs": (lambda: entry("n = f900(k)", defs=fanning_defs(900, 1)), "16 deep (a limit)"),
    "formula defs": (lambda: entry(formula="f14(x)", defs=fanning_defs(14, 9)), PARTS),
}
HEAD = "def main(x: f32[2]):\n"
OVERSIZED_PROGRAMS = {
    "size": (lambda: HEAD + "#" * (10 << 20), "10 MB (a limit)"),
    "steps": (lambda: HEAD + " x = neg(x)\n" * 100_001, "100,000 steps (a limit)"),
    "names": (lambda: HEAD + " y = x\n" * 1_000_000, "100,000 steps (a limit)"),
    "list": (lambda: HEAD + " return cat([" + "x," * 4_000_000 + "])", "100,000 entries"),
    "doubling": (lambda: HEAD + " a = [x]\n" + " a = [*a, *a]\n" * 60 + " return x", "100,000 en"),
    "nesting": (lambda: HEAD + " return " + nested("neg({})", "x", 5000), "100 deep (a limit)"),
    "digits": (lambda: HEAD + " return add(x, " + "9" * 5000 + ")", "int64 (a limit)"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_registry_names_its_limit(tmp_path, capsys, name):
    make, limit = OVERSIZED[name]
    assert main(["gen", "--registry", str(write(tmp_path, make()))]) == 2
    assert limit in capsys.readouterr().err


@pytest.mark.parametrize("name", OVERSIZED_PROGRAMS)
def test_an_oversized_program_names_its_limit(tmp_path, capsys, name):
    make, limit = OVERSIZED_PROGRAMS[name]
    (tmp_path / "big.ops").write_text(make())
    assert main(["run", str(tmp_path / "big.ops")]) == 2
    assert limit in capsys.readouterr().err


@pytest.mark.slow
def test_the_deepest_allowed_entry_works(tmp_path):
    text = entry("n = " + nested("(1 + {})", "k", 98), nested("(1 + {})", "n", 97) + " + x")
    assert load(tmp_path, text).call("op", np.float32([1]), 2).tolist() == [198]


HOSTILE = '*/ "\' %s %n {{ 7*7 }} {% x %} ../ """ \\ ??/ coding:rot13 é $(x) \\'


@pytest.mark.parametrize(
    "backend",
    ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "stablehlo"))],
)
def test_users_text_and_names_change_no_code(tmp_path, backend):
    message = repr(HOSTILE.replace("{", "{{").replace("}", "}}"))
    body = {
        "doc": f"{HOSTILE}\n#error\nraise SystemExit {'long ' * 1000}",
        "args": f"int: Float, uint64_t: Float, main: Float, call: Literal['a', {HOSTILE!r}]",
        "rules": f"assert call == 'a', {message}\nfloat = new(int.shape, int.dtype)  # {HOSTILE}",
        "map": "formula = int + uint64_t; int_row = formula * main; float = int_row - int",
    }
    path = tmp_path / "*\"'{{ 1 }}\n coding=hex \\.yaml"
    path.write_text(json.dumps({"ops": {"int::rotary_encoding": body}}))
    for _ in range(2):
        assert main(["gen", "--registry", str(path), "-o", str(tmp_path / "a" / "b")]) == 0
        path.write_text(path.read_text().replace("long", "wide"))
    test = tmp_path / "a" / "b" / "tests" / "test_int_rotary_encoding.py"
    names = {"__file__": str(test)}
    exec(compile(test.read_bytes(), test, "exec"), names)
    assert names["OPS"].op(names["OP"]).schema.doc.startswith(HOSTILE)

    working_backend(backend)
    call, x = opforge.load(path).call, np.float32([1, 2])
    assert call("rotary_encoding", x, x, x, "a", backend=backend).tolist() == [1, 6]
    with pytest.raises(opforge.OpError) as caught:
        call("rotary_encoding", x, x, x, HOSTILE, backend=backend)
    assert str(caught.value) == f"rotary_encoding: {HOSTILE}"
