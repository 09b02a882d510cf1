/* The integers that a formula keeps apart from its compute type. OF_INTEGER is OF_INT64, or OF_INT32
 * where the generator has proved that to be enough. They have as many lanes as an of_vec, and so
 * may fill several registers: each function is a loop for the compiler to turn into vectors. */
#ifndef OF_INTEGERS_H
#define OF_INTEGERS_H

#include "maths_int64.h"
#include "vec.h"

#if OF_INTEGER == OF_INT32
typedef int32_t of_integer;
typedef uint32_t of_unsigned;
#else
typedef int64_t of_integer;
typedef uint64_t of_unsigned;
#endif
enum { OF_INTEGER_BITS = 8 * sizeof(of_integer) };

typedef struct {
    of_integer lane[OF_LANES];
} of_integers;

/* gcc would unroll a short loop before it looks for vectors, and then find none. */
#if defined(OF_PORTABLE) || defined(__clang__)
#define OF_EACH_LANE for (int i = 0; i < OF_LANES; i++)
#else
#define OF_EACH_LANE _Pragma("GCC unroll 1") for (int i = 0; i < OF_LANES; i++)
#endif

OF_INLINE of_integers v_int_splat(of_integer x) {
    of_integers v;
    OF_EACH_LANE v.lane[i] = x;
    return v;
}

OF_INLINE of_integers v_int_load(const of_integer *from) {
    of_integers v;
    OF_EACH_LANE v.lane[i] = from[i];
    return v;
}

OF_INLINE void v_int_store(of_integer *to, of_integers v) { OF_EACH_LANE to[i] = v.lane[i]; }

OF_INLINE const of_integer *of_repeat_integer(of_integer *buffer, of_integer x) {
    v_int_store(buffer, v_int_splat(x));
    return buffer;
}

OF_INLINE of_vec v_real(of_integers a) {
    of_real lanes[OF_LANES];
    OF_EACH_LANE lanes[i] = (of_real)(OF_COMPUTE == OF_BOOL ? a.lane[i] != 0 : a.lane[i]);
    return v_load(lanes);
}

OF_INLINE of_integers v_int_select(of_mask m, of_integers x, of_integers y) {
    of_signed chosen[OF_LANES];
    memcpy(chosen, &m, sizeof m);
    OF_EACH_LANE x.lane[i] = (x.lane[i] & chosen[i]) | (y.lane[i] & ~(of_integer)chosen[i]);
    return x;
}

#define OF_INTEGER_TEST(name, sign)                                     \
    OF_INLINE of_mask v_int_##name(of_integers x, of_integers y) {      \
        of_signed lanes[OF_LANES];                                      \
        of_mask m;                                                      \
        OF_EACH_LANE lanes[i] = (of_signed)-(x.lane[i] sign y.lane[i]); \
        memcpy(&m, lanes, sizeof m);                                    \
        return m;                                                       \
    }
OF_INTEGER_TEST(eq, ==)
OF_INTEGER_TEST(ne, !=)
OF_INTEGER_TEST(lt, <)
OF_INTEGER_TEST(le, <=)
OF_INTEGER_TEST(gt, >)
OF_INTEGER_TEST(ge, >=)
OF_INLINE of_mask v_int_nonzero(of_integers a) { return v_int_ne(a, v_int_splat(0)); }

/* Defines of_integer_NAME on one lane, and v_int_NAME on all. */
#define OF_INTEGER_PAIR(name, result)                                                            \
    OF_INLINE of_integer of_integer_##name(of_integer a, of_integer b) { return (of_integer)(result); } \
    OF_INLINE of_integers v_int_##name(of_integers x, of_integers y) {                           \
        OF_EACH_LANE x.lane[i] = of_integer_##name(x.lane[i], y.lane[i]);                        \
        return x;                                                                                \
    }
OF_INTEGER_PAIR(add, (of_unsigned)a + (of_unsigned)b)
OF_INTEGER_PAIR(sub, (of_unsigned)a - (of_unsigned)b)
OF_INTEGER_PAIR(mul, (of_unsigned)a * (of_unsigned)b)
OF_INTEGER_PAIR(min, b < a ? b : a)
OF_INTEGER_PAIR(max, b > a ? b : a)
OF_INTEGER_PAIR(floor_div, of_floor_div(a, b))
OF_INTEGER_PAIR(mod, of_mod(a, b))
OF_INTEGER_PAIR(divide, of_trunc_div(a, b))
OF_INTEGER_PAIR(fmod, of_fmod(a, b))
OF_INTEGER_PAIR(pow, of_pow(a, b))
OF_INTEGER_PAIR(bit_and, a & b)
OF_INTEGER_PAIR(bit_or, a | b)
OF_INTEGER_PAIR(bit_xor, a ^ b)
/* A count that is negative or past the top bit shifts every bit out. */
OF_INTEGER_PAIR(shift_left, (of_unsigned)b < OF_INTEGER_BITS ? (of_unsigned)a << b : 0)
OF_INTEGER_PAIR(shift_right, a >> ((of_unsigned)b < OF_INTEGER_BITS ? b : OF_INTEGER_BITS - 1))

OF_INLINE of_integers v_int_neg(of_integers a) { return v_int_sub(v_int_splat(0), a); }
OF_INLINE of_integers v_int_abs(of_integers a) { return v_int_max(a, v_int_neg(a)); }
OF_INLINE of_integers v_int_bit_not(of_integers a) { return v_int_bit_xor(a, v_int_splat(-1)); }
OF_INLINE of_integers v_int_sign(of_integers a) {
    return v_int_max(v_int_min(a, v_int_splat(1)), v_int_splat(-1));
}

#endif
