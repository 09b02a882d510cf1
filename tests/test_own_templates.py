"""An entry that brings the C of its routine in a template."""

import subprocess

import numpy as np
import pytest
from registries import write

import opforge
from opforge.cli.main import main
from opforge.core.errors import SourceError
from opforge.runner.backends import get_backend

ENTRY = """\
ops:
  acme::shift:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    own: cumsum(out, x)  # a built-in routine's name, whose shaders must not stand in
    template: c code/shift.c.j2
    reference: refs.py:shift
"""
TEMPLATE = """\
{% from "amount.j2" import amount %}
{% for name in arguments %}
/* {{ name }} */
{% endfor %}
static void {{ routine }}_run(const of_context *context, {{ parameters }}) {
    (void)context;
    for (int64_t i = 0; i < of_numel(x); i++) of_set(out, i, of_get(x, i) + {{ amount }});
}
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "c code").mkdir()
    write(tmp_path / "c code", TEMPLATE, "shift.c.j2")
    write(tmp_path, "{% set amount = 1 %}", "amount.j2")
    write(tmp_path, "def shift(x):\n    return x + 1\n", "refs.py")
    return write(tmp_path, ENTRY)


def test_it_runs_and_an_edit_shows_at_once(project):
    x = np.float16([[1, 2], [3, 4]]).T[::-1]
    assert opforge.load(project).call("shift", x).tolist() == [[3, 5], [2, 4]]
    write(project.parent, "{% set amount = 10 %}", "amount.j2")
    mine = opforge.load(project)
    assert mine.call("shift", x).tolist() == [[12, 14], [11, 13]]
    for backend in ("vulkan", "tosa", "stablehlo"):
        assert "is written in C alone" in get_backend(backend).lacks(mine.op("shift"))
    assert get_backend("vulkan-texture").lacks(mine.op("shift"))


LIMIT = "(a limit); look for a loop"
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{{ rutine }}", "'rutine' is undefined; did you mean 'routine'?"),
        ("{{ name.__class__.__mro__ }}", "unsafe"),
        ("{% include '../secret.j2' %}", "there is no template '../secret.j2'"),
        ('#include "mine.h"', "{% include"),
        ("int a = 1 +;", "expected expression"),
        (FOREVER, LIMIT),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("int a[1][2] = {{1, ;}};", "{% raw %}"),
                ("{{ '\\0' }}", "control character"),
                ("{{ name * 10**10 }}", LIMIT),
                ("{{ 9 ** (9 ** 9) }}", LIMIT),
                ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", LIMIT),
            ]
        ),
    ],
)
def test_a_mistake_is_found_at_its_line(project, line, cause):
    write(project.parent.parent, "/* from outside */", "secret.j2")
    write(project.parent / "c code", TEMPLATE.replace("(void)context;", line), "shift.c.j2")
    with pytest.raises(SourceError) as caught:
        opforge.load(project).call("shift", np.float32([1]))
    assert cause in caught.value.cause
    assert caught.value.location.file.endswith("c code/shift.c.j2")
    assert caught.value.location.line == 6


def test_a_missing_routine_is_spelled_out(project):
    write(project.parent / "c code", "/* cumsum_run() */", "shift.c.j2")
    head = "cumsum_run(const of_context *context, const of_tensor *out, const of_tensor *x)"
    with pytest.raises(SourceError) as caught:
        opforge.load(project)
    assert head in caught.value.cause


def test_a_link_shows_no_file_from_elsewhere(project):
    template = project.parent / "c code" / "shift.c.j2"
    template.symlink_to(template.rename(project.parent.parent / "elsewhere.j2"))
    with pytest.raises(SourceError, match=r"my_ops.yaml:6:15: .*in the registry's folder"):
        opforge.load(project)


@pytest.mark.slow
def test_it_survives_export(project, require_tool):
    folder, build = project.parent / "exported", project.parent / "build"
    options = ["--ops", "shift", "--dtypes", "f32", "--registry", str(project), "-o", str(folder)]
    assert main(["export", "--to", "c", *options]) == 0
    cmake = require_tool("cmake")
    for command in (
        [cmake, "-S", folder, "-B", build, "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"],
        [cmake, "--build", build],
        [require_tool("ctest"), "--test-dir", build, "--no-tests=error"],
    ):
        answer = subprocess.run(command, capture_output=True, text=True)
        assert answer.returncode == 0, answer.stdout + answer.stderr
