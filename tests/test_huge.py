"""Tensors of more than 2^31 elements. They need 8 GB, so they run only with OPFORGE_TEST_HUGE=1."""

import os

import numpy as np
import pytest

import opforge

pytestmark = [
    pytest.mark.skipif(not os.environ.get("OPFORGE_TEST_HUGE"), reason="set OPFORGE_TEST_HUGE=1"),
    pytest.mark.parametrize("backend", ["cpu", "portable"]),
]

SIDE = 46_400  # its square is past 2^31
MARKS = {5: 1, 2**31 - 1: 2, 2**31: 3, SIDE**2 - 3: 100}


@pytest.fixture(scope="module")
def marked():
    x = np.zeros(SIDE**2, np.int8)
    x[list(MARKS)] = list(MARKS.values())
    return x


def marks_of(array):
    flat = array.reshape(-1)
    return {int(at): int(flat[at]) for at in np.flatnonzero(flat.view(bool))}


def test_map(marked, backend):
    negated = opforge.call("neg", marked, backend=backend)
    assert marks_of(negated) == {at: -value for at, value in MARKS.items()}


def test_copy(marked, backend):
    transposed = opforge.call("t_copy", marked.reshape(SIDE, SIDE), backend=backend)
    assert marks_of(transposed) == {at % SIDE * SIDE + at // SIDE: v for at, v in MARKS.items()}


def test_reduce(marked, backend):
    assert opforge.call("sum.dim_IntList", marked, [0], backend=backend) == sum(MARKS.values())
    assert opforge.call("argmax", marked, backend=backend) == SIDE**2 - 3
    columns = opforge.call("amax", marked.reshape(SIDE, SIDE), [0], backend=backend)
    assert marks_of(columns) == {at % SIDE: value for at, value in MARKS.items()}
