"""Refusals are worded in C with no printf, and must read as Python's do."""

import ctypes
import struct

import numpy as np

from opforge.core.refusals import refusal
from opforge.runner.backends.cpu.backend import PORTABLE_FLAGS
from opforge.runner.backends.cpu.build import Library, build

DRIVER = """
#include "rules.h"
void word(char *text, double real, int64_t integer) {
    of_call call = {.status = OF_OK};
    of_refuse(&call, "%f %i", real, integer);
    strcpy(text, call.message);
}
"""
EDGES = [0.0, 1.0, 0.1, 2.5, 1e-4, 1e-5, 9.9999999999999995e-5, 1e14, 1e15, 1e22, 1e100, 5e-324]
EDGES += [999999999999999.5, 100000000000000.5, 100000000000001.5, 2.2250738585072009e-308]
EDGES += [1.7976931348623157e308, 4.4501477170144023e-308, float("inf"), float("nan")]


def test_numbers_read_as_in_python(tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER)
    word = ctypes.CDLL(str(build([Library(tmp_path / "driver.c", PORTABLE_FLAGS)])[0])).word
    word.argtypes = [ctypes.c_char_p, ctypes.c_double, ctypes.c_int64]
    rng, text = np.random.default_rng(0), ctypes.create_string_buffer(512)
    reals = [*EDGES, *(-x for x in EDGES), *struct.unpack("300d", rng.bytes(2400))]
    reals += (rng.standard_normal(300) * 10.0 ** rng.integers(-7, 18, 300)).round(3).tolist()
    integers = [0, -1, 10, 2**63 - 1, -(2**63), *rng.integers(-(2**63), 2**63 - 1, 999).tolist()]
    for real, integer in zip(reals, integers, strict=False):
        word(text, real, integer)
        assert text.value.decode() == str(refusal("%s %s", real, integer))
