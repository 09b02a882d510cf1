/* Division and powers of one integer. Dividing by zero gives 0. Dividing by -1 is set apart, as
 * the lowest integer would trap. */
#ifndef OF_MATHS_INT64_H
#define OF_MATHS_INT64_H

#include <stdint.h>

static inline int64_t of_fmod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

static inline int64_t of_trunc_div(int64_t a, int64_t b) {
    if (b == 0) return 0;
    return b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b;
}

static inline int64_t of_mod(int64_t a, int64_t b) {
    const int64_t rest = of_fmod(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline int64_t of_floor_div(int64_t a, int64_t b) {
    return of_trunc_div(a, b) - (of_fmod(a, b) != 0 && (a < 0) != (b < 0));
}

/* Wraps. A negative power is a fraction, and so 0, unless the base is 1 or -1. */
static inline int64_t of_pow(int64_t base, int64_t power) {
    if (power < 0) return base == 1 || base == -1 ? (power & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t factor = (uint64_t)base; power; power >>= 1, factor *= factor)
        result *= power & 1 ? factor : 1;
    return (int64_t)result;
}

#endif
