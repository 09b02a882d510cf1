/* An exact fmod. Included by maths_vector.h. */
#ifndef OF_MATHS_FMOD_H
#define OF_MATHS_FMOD_H

#if OF_COMPUTE == OF_FLOAT64 && !defined(OF_NATIVE_FMA)
OF_BY_LANE_PAIR(v_fmod, fmod)
#else

OF_OUT_OF_LINE __attribute__((cold)) of_vec v_redo_fmod(of_vec rest, of_mask m, of_vec a,
                                                        of_vec b) {
    for (int i = 0; i < OF_LANES; i++)
        if (m[i]) rest[i] = OF_LIBM(fmod)(a[i], b[i]);
    return rest;
}

/* Below OF_ALL_WHOLE, the rounded quotient truncates to the true whole part or to one more. Either
 * way what is left over fits a float, provided that the product is not rounded. */
OF_INLINE of_vec v_fmod(of_vec a, of_vec b) {
    of_vec size = v_abs(a), step = v_abs(b), quotient = size / step;
    of_mask quick = v_lt(quotient, v_splat(OF_ALL_WHOLE)) & v_lt(step, v_splat(INFINITY));
    of_vec whole = v_only_where(quick, quotient);
    whole = OF_BY_WIDTH(v_from_whole(__builtin_convertvector(whole, of_mask)), v_trunc(whole));
#ifdef OF_NATIVE_FMA
    of_vec rest = OF_NATIVE_FMA(-whole, step, size);
#else
    of_vec rest = OF_TO_FLOATS(OF_WIDEN(size) - OF_WIDEN(whole) * OF_WIDEN(step));
#endif
    rest = v_with_sign(rest + v_only_where(v_lt(rest, v_splat(0)), step), a);
    return v_any(~quick) ? v_redo_fmod(rest, ~quick, a, b) : rest;
}

#endif
#endif
