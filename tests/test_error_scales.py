"""Steps that overflow or cancel excuse the elements that they reach, and no others."""

import numpy as np
from test_verify import INF, f32, problem_of


def test_a_product_may_overflow_before_it_is_scaled_down():
    def problem(left):
        return problem_of(
            lambda *_: f32([INF]), "addmm", f32(0), f32([left]), f32([1.3]), alpha=0.5
        )

    assert problem(3e38) is None
    assert "is inf" in problem(1e38)


def test_an_infinite_weight_takes_either_sign_only_beside_the_mean():
    x, weight = f32(-1e30, 1e10, 1e30), f32(INF, INF, INF)
    statistics = f32(1e10 / 3), f32(np.sqrt(1.5) * 1e-30)

    def problem(*out):
        arguments = x, [3], weight, None, 1e-5
        return problem_of(lambda *_: (f32(*out), *statistics), "native_layer_norm", *arguments)

    assert problem(-INF, -INF, INF) is None
    assert "out[2]" in problem(-INF, INF, -INF)


def test_a_gain_that_underflows_loses_digits_but_no_more():
    def problem(weight, out):
        arguments = f32([-1e9]), f32(weight), None, f32(0), f32(2), 0.0, 0.0
        name = "_native_batch_norm_legit_no_training"
        return problem_of(lambda *_: (f32([out]), f32(), f32()), name, *arguments)

    assert problem(1e-45, -1.4012985e-36) is None  # as PyTorch has it; exactly, -9.9e-37
    assert "out[0,0]" in problem(1e-45, -1e-27)
    assert "out[0,0]" in problem(1e-30, -7.072e-22)


def test_sorted_terms_may_miss_by_more_than_shuffled_ones():
    ramp = np.linspace(-4, 4, 2001, dtype=np.float32)
    shuffled = np.random.default_rng(0).permutation(ramp)

    def problem(terms, total):
        return problem_of(lambda *_: f32(total), "sum.dim_IntList", terms, [0], True)

    assert problem(ramp, 0.02) is None
    assert problem(shuffled, 0.02) and problem(ramp, 0.2)
