/* The compute type and its vectors. OF_COMPUTE picks the type when an op is compiled.
 * With OF_PORTABLE a vector is one plain C11 value; otherwise it is a GCC/Clang vector, which
 * becomes AVX-512, AVX2, SSE2 or NEON. Every primitive means the same in both. */
#ifndef OF_VEC_H
#define OF_VEC_H

#include <math.h>
#include <string.h>

#include "opforge.h"

#ifndef OF_COMPUTE
#define OF_COMPUTE OF_FLOAT32
#endif

#if OF_IS_IN(OF_SET_NARROW_FLOATS | OF_SET_FLOAT8 | OF_SET_COMPLEX, OF_COMPUTE)
#error "this dtype is only stored; the narrow floats compute in float32"
#endif
#define OF_IS_FLOAT OF_IS_IN(OF_SET_FLOATS, OF_COMPUTE)
#define OF_IS_SIGNED OF_IS_IN(OF_SET_SIGNED, OF_COMPUTE)
#define OF_REAL_BYTES OF_SIZE_OF(OF_COMPUTE)

/* of_bits and of_signed are the integers of the same width as of_real. */
#if OF_REAL_BYTES == 8
typedef uint64_t of_bits;
typedef int64_t of_signed;
#elif OF_REAL_BYTES == 4
typedef uint32_t of_bits;
typedef int32_t of_signed;
#elif OF_REAL_BYTES == 2
typedef uint16_t of_bits;
typedef int16_t of_signed;
#else
typedef uint8_t of_bits;
typedef int8_t of_signed;
#endif

#if OF_COMPUTE == OF_FLOAT32
typedef float of_real;
#elif OF_COMPUTE == OF_FLOAT64
typedef double of_real;
#elif OF_IS_SIGNED
typedef of_signed of_real;
#else
typedef of_bits of_real;
#endif

#if OF_IS_FLOAT
#define OF_HIGHEST ((of_real)INFINITY)
#define OF_LOWEST (-OF_HIGHEST)
#elif !OF_IS_SIGNED
#define OF_HIGHEST ((of_real)(OF_COMPUTE == OF_BOOL ? 1 : -1))
#define OF_LOWEST ((of_real)0)
#else
#define OF_HIGHEST ((of_real)((of_bits) - 1 >> 1))
#define OF_LOWEST ((of_real)(-OF_HIGHEST - 1))
#endif

#ifdef OF_PORTABLE

#define OF_INLINE static inline
#define OF_LANES 1
#ifndef OF_VECTOR_REGISTERS
#define OF_VECTOR_REGISTERS 16
#endif
typedef of_real of_vec;
typedef of_signed of_mask; /* 0 or -1 */
#define OF_LANE(vector, lane) (*((void)(lane), &(vector)))
#define OF_MASK(comparison) ((of_mask) - (comparison))
#define OF_WRAPPING(a, op, b) ((of_vec)((uint64_t)(a)op(uint64_t)(b)))

OF_INLINE of_vec v_splat(of_real x) { return x; }
OF_INLINE of_vec v_select(of_mask m, of_vec a, of_vec b) { return m ? a : b; }

#else

#ifndef OF_VECTOR_BYTES
#if defined(__AVX512F__) && defined(__AVX512BW__)
#define OF_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define OF_VECTOR_BYTES 32
#else
#define OF_VECTOR_BYTES 16
#endif
#endif
#ifndef OF_VECTOR_REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define OF_VECTOR_REGISTERS 32
#else
#define OF_VECTOR_REGISTERS 16
#endif
#endif

#define OF_INLINE static inline __attribute__((always_inline))
#define OF_LANES (OF_VECTOR_BYTES / OF_REAL_BYTES)
typedef of_real of_vec __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef of_signed of_mask __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef of_bits of_vec_bits __attribute__((vector_size(OF_VECTOR_BYTES)));
#define OF_LANE(vector, lane) ((vector)[lane])
#define OF_MASK(comparison) ((of_mask)(comparison))
#define OF_WRAPPING(a, op, b) ((of_vec)((of_vec_bits)(a)op(of_vec_bits)(b)))

/* Subtracting zero keeps the sign of -0, which adding would not. */
OF_INLINE of_vec v_splat(of_real x) { return x - (of_vec){0}; }
OF_INLINE of_vec v_select(of_mask m, of_vec a, of_vec b) {
    return (of_vec)((m & (of_mask)a) | (~m & (of_mask)b));
}

#endif

OF_INLINE of_vec v_load(const of_real *from) {
    of_vec v;
    memcpy(&v, from, sizeof v);
    return v;
}
OF_INLINE void v_store(of_real *to, of_vec v) { memcpy(to, &v, sizeof v); }

/* Integers wrap. For bool, adding is "or" and multiplying is "and". */
#if OF_IS_FLOAT
OF_INLINE of_vec v_add(of_vec a, of_vec b) { return a + b; }
OF_INLINE of_vec v_sub(of_vec a, of_vec b) { return a - b; }
OF_INLINE of_vec v_mul(of_vec a, of_vec b) { return a * b; }
OF_INLINE of_vec v_div(of_vec a, of_vec b) { return a / b; }
OF_INLINE of_vec v_neg(of_vec a) { return -a; }
#elif OF_COMPUTE == OF_BOOL
OF_INLINE of_vec v_add(of_vec a, of_vec b) { return a | b; }
OF_INLINE of_vec v_sub(of_vec a, of_vec b) { return a ^ b; }
OF_INLINE of_vec v_mul(of_vec a, of_vec b) { return a & b; }
OF_INLINE of_vec v_neg(of_vec a) { return a; }
#else
OF_INLINE of_vec v_add(of_vec a, of_vec b) { return OF_WRAPPING(a, +, b); }
OF_INLINE of_vec v_sub(of_vec a, of_vec b) { return OF_WRAPPING(a, -, b); }
OF_INLINE of_vec v_mul(of_vec a, of_vec b) { return OF_WRAPPING(a, *, b); }
OF_INLINE of_vec v_neg(of_vec a) { return v_sub(v_splat(0), a); }
#endif

/* a * b + c. Tuned builds contract it to one instruction where the CPU has it. */
OF_INLINE of_vec v_fma(of_vec a, of_vec b, of_vec c) { return v_add(v_mul(a, b), c); }

OF_INLINE of_mask v_eq(of_vec a, of_vec b) { return OF_MASK(a == b); }
OF_INLINE of_mask v_ne(of_vec a, of_vec b) { return OF_MASK(a != b); }
OF_INLINE of_mask v_lt(of_vec a, of_vec b) { return OF_MASK(a < b); }
OF_INLINE of_mask v_le(of_vec a, of_vec b) { return OF_MASK(a <= b); }
OF_INLINE of_mask v_gt(of_vec a, of_vec b) { return OF_MASK(a > b); }
OF_INLINE of_mask v_ge(of_vec a, of_vec b) { return OF_MASK(a >= b); }
OF_INLINE of_mask v_isnan(of_vec a) { return v_ne(a, a); }
OF_INLINE of_mask v_and(of_mask a, of_mask b) { return a & b; }
OF_INLINE of_mask v_or(of_mask a, of_mask b) { return a | b; }
OF_INLINE of_mask v_not(of_mask a) { return ~a; }
OF_INLINE of_mask v_nonzero(of_vec a) { return v_ne(a, v_splat(0)); }
OF_INLINE of_vec v_number(of_mask m) { return v_select(m, v_splat(1), v_splat(0)); }

#endif
