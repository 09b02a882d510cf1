/* An exact fmod on float32 vectors. Included by maths_float32.h. */
#ifndef OF_MATHS_FMOD_H
#define OF_MATHS_FMOD_H

OF_OUT_OF_LINE __attribute__((cold)) of_vec v_redo_fmod(of_vec rest, of_mask m, of_vec a,
                                                        of_vec b) {
    for (int i = 0; i < OF_LANES; i++)
        if (m[i]) rest[i] = fmodf(a[i], b[i]);
    return rest;
}

/* Below 2^23, the rounded quotient truncates to the true whole part or to one more. Either way
 * what is left over fits a float, provided that the product is not rounded. */
OF_INLINE of_vec v_fmod(of_vec a, of_vec b) {
    of_vec size = v_abs(a), step = v_abs(b), quotient = size / step;
    of_mask quick = v_lt(quotient, v_splat(0x1p23f)) & v_lt(step, v_splat(INFINITY));
    of_vec whole = OF_TO_FLOATS(__builtin_convertvector(v_only_where(quick, quotient), of_mask));
#ifdef OF_NATIVE_FMA
    of_vec rest = OF_NATIVE_FMA(-whole, step, size);
#else
    of_vec rest = OF_TO_FLOATS(OF_WIDEN(size) - OF_WIDEN(whole) * OF_WIDEN(step));
#endif
    rest = v_with_sign(rest + v_only_where(v_lt(rest, v_splat(0)), step), a);
    return v_any(~quick) ? v_redo_fmod(rest, ~quick, a, b) : rest;
}

#endif
