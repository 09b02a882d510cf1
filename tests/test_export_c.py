"""`export --to c`, built and run. benchmarks/export_matrix.py does that for the whole catalogue."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from opforge.cli.main import main
from opforge.core.paths import DATA
from opforge.runner.backends.cpu.build import C_FOLDER

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
CALLER_PRINTS = """\
4 other needs int32, which was not exported
1 other has a bad dtype
1 other has a bad dtype
1 other has a bad rank
1 the shape [-2] has a negative size
1 other has a bad origin
1 other has NULL or misaligned data
1 other has a bad address
1 result 0 must be a dense float32[2,2]
1 a result has NULL or misaligned data
0
0
21 42 23 44
2 outputs is too short
0
1 scratch has a bad address
1 the call needs more scratch than was planned
0
7 10 15 22
"""
AWKWARD = r"""
ops:
  test::odd:
    doc: "a */ b /* \"c\" %s %n {{ 1 + 1 }} ${CMAKE_X} ../../x | <b> ???/\n#error no\\"
    args: "template: Float, delete: float = 1, results: Literal['*/', '\"', '??/'] = '*/'"
    rules: |
      assert template.rank == 2, "*/ %s %n ??/ \" \\ ${{X}} is {template}"
      out = new(template.shape, template.dtype)
    map: out = template * 3
"""


def run(*words):
    answer = subprocess.run([*map(str, words)], capture_output=True, text=True)
    assert answer.returncode == 0, answer.stdout + answer.stderr
    return answer.stdout


def export(folder, *words):
    assert main(["export", "--to", "c", "-o", str(folder), *map(str, words)]) == 0
    return folder


def compiled(folder, *flags):
    """One object, from simply compiling every source."""
    sources = sorted(folder.glob("src/**/*.c"))
    run("cc", *STRICT, *flags, "-r", "-nostdlib", *sources, "-o", folder.with_suffix(".o"))
    return folder.with_suffix(".o")


def self_test(folder, library):
    run("cc", *STRICT, folder / "test/selftest.c", library, "-lm", "-o", folder.with_suffix(".run"))
    return subprocess.run([folder.with_suffix(".run")], capture_output=True, text=True)


CHOICE = ("--ops", "add.Tensor,mm", "--dtypes", "float32", "--namespace", "acme")


@pytest.fixture(scope="module")
def acme(tmp_path_factory):
    folder = export(tmp_path_factory.mktemp("export") / "with space", *CHOICE)
    return folder, compiled(folder)


def test_it_computes_and_refuses_malformed_calls(acme, tmp_path):
    folder, library = acme
    caller = Path(__file__).with_name("export_caller.c")
    run("cc", *STRICT, f"-I{folder}/include", caller, library, "-lm", "-o", tmp_path / "caller")
    assert run(tmp_path / "caller") == CALLER_PRINTS
    assert "ok   acme_mm: 3 valid, 2 refused" in self_test(folder, library).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_it_has_no_heap_no_state_and_only_its_own_names(acme, require_tool):
    symbols = [line.split()[-2:] for line in run(require_tool("nm"), acme[1]).splitlines()]
    assert [name for kind, name in symbols if kind in "bBdDC"] == []
    assert [name for kind, name in symbols if kind in "TR" and not name.startswith("acme_")] == []
    needed = " ".join(name for kind, name in symbols if kind == "U")
    assert not any(word in needed for word in ("alloc", "printf", "pthread", "Py"))


def test_it_is_the_same_from_another_process(acme, tmp_path):
    run(sys.executable, "-m", "opforge", "export", "--to", "c", *CHOICE, "-o", tmp_path)
    record = ".opforge-export.json"
    assert (tmp_path / record).read_text() == (acme[0] / record).read_text()
    assert not any(str(DATA) in p.read_text() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.slow
def test_ctest_passes_tuned_and_finds_a_planted_fault(tmp_path, require_tool):
    ops = "div.Tensor,split_with_sizes_copy.out"
    source = export(tmp_path / "ops", "--ops", ops, "--dtypes", "f16,i32", "--tuned")
    cmake, build = require_tool("cmake"), tmp_path / "build"
    run(cmake, "-S", source, "-B", build, "-DCMAKE_C_FLAGS=-O0 -Werror")
    run(cmake, "--build", build)
    ctest = [require_tool("ctest"), "--test-dir", build, "--output-on-failure"]
    assert "0 tests failed out of 2" in run(*ctest)
    kernel = source / "src/aten_div_Tensor.kernel.h"
    kernel.write_text(kernel.read_text().replace("v_div(self, other)", "v_div(other, self)"))
    run(cmake, "--build", build)
    report = subprocess.run(ctest, capture_output=True, text=True).stdout
    assert "FAIL aten_div_Tensor, case 0: element" in report
    assert "1 tests failed out of 2" in report


@pytest.mark.slow
def test_awkward_text_stays_text_and_two_exports_link_in_cpp(acme, tmp_path, capsys, require_tool):
    (tmp_path / "ops.yaml").write_text(AWKWARD)
    odd = export(tmp_path / "odd", "--registry", tmp_path / "ops.yaml", "--dtypes", "float32")
    assert "does not check the values of odd: it has no reference" in capsys.readouterr().err
    assert "CMAKE_X" not in (odd / "CMakeLists.txt").read_text()
    library = compiled(odd)
    tested = self_test(odd, library)
    assert (tested.returncode, tested.stdout.count("not checked: it has no reference")) == (0, 1)
    (tmp_path / "both.cpp").write_text(r"""
        #include <cstdio>
        #include "acme_ops.h"
        #include "test_ops.h"
        int main() {
            float x[] = {1, 2}, y[2], z[2];
            const int64_t shape[] = {1, 2};
            of_tensor a = of_dense(x, OF_FLOAT32, 2, shape), b = a, c = a;
            b.data = y, c.data = z;
            of_call call;
            of_start_call(&call, nullptr, 0);
            test_odd(&call, &a, 1, "\"", &b);
            acme_add_Tensor(&call, &a, &b, of_float_scalar(0.5), &c);
            a.rank = 1;
            test_odd(&call, &a, 1, "*/", &b);
            std::printf("%g %g %s", z[0], z[1], call.message);
        }""")
    flags = ["-std=c++11", *STRICT[1:], f"-I{acme[0]}/include", f"-I{odd}/include"]
    run(require_tool("c++"), *flags, tmp_path / "both.cpp", acme[1], library, "-o", tmp_path / "a")
    assert run(tmp_path / "a") == '2.5 5 */ %s %n ??/ " \\ ${X} is float32[1]'


@pytest.mark.slow
def test_float32_add_is_under_8_kb_on_cortex_m4(require_tool):
    require_tool("arm-none-eabi-gcc")
    script = DATA / "benchmarks/export_matrix.py"
    assert "size: bytes" in run(sys.executable, script, "size")


def test_any_parts_of_the_runtime_can_be_linked_together():
    sources = (C_FOLDER / "runtime").glob("*.c")
    pattern = re.compile(r"^(?!static|OF_INLINE)\w[\w ]* \*?(of_\w+)\(", re.MULTILINE)
    names = [name for path in sources for name in set(pattern.findall(path.read_text()))]
    assert len(names) > 100
    assert [name for name in set(names) if names.count(name) > 1] == []
