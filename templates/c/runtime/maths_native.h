/* Float instructions that vector extensions cannot spell. Each macro is defined only where the
 * CPU has the instruction at this vector width, and maths.h has a fallback for each. */
#ifndef OF_MATHS_NATIVE_H
#define OF_MATHS_NATIVE_H

#include "vec.h"

#if OF_IS_FLOAT && !defined(OF_PORTABLE)

#if defined(__SSE2__)

#if OF_COMPUTE == OF_FLOAT32
#define OF_X86(name, suffix) __builtin_ia32_##name##ps##suffix
#else
#define OF_X86(name, suffix) __builtin_ia32_##name##pd##suffix
#endif
#define OF_TO_EVEN 8
#define OF_DOWN 9
#define OF_UP 10
#define OF_TO_ZERO 11

/* Min and max return their second operand when either is NaN. */
#if OF_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define OF_USUAL_ROUNDING 4
#ifdef __clang__
#define OF_NATIVE_MAX(a, b) OF_X86(max, 512)(a, b, OF_USUAL_ROUNDING)
#define OF_NATIVE_MIN(a, b) OF_X86(min, 512)(a, b, OF_USUAL_ROUNDING)
#define OF_NATIVE_SQRT(a) OF_X86(sqrt, 512)(a, OF_USUAL_ROUNDING)
#else
#define OF_NATIVE_MAX(a, b) OF_X86(max, 512_mask)(a, b, a, -1, OF_USUAL_ROUNDING)
#define OF_NATIVE_MIN(a, b) OF_X86(min, 512_mask)(a, b, a, -1, OF_USUAL_ROUNDING)
#define OF_NATIVE_SQRT(a) OF_X86(sqrt, 512_mask)(a, a, -1, OF_USUAL_ROUNDING)
#endif
#define OF_NATIVE_ROUND(a, way) OF_X86(rndscale, _mask)(a, way, a, -1, OF_USUAL_ROUNDING)
#define OF_NATIVE_SCALE(a, power) OF_X86(scalef, 512_mask)(a, power, a, -1, OF_USUAL_ROUNDING)
#define OF_NATIVE_FMA(a, b, c) OF_X86(vfmadd, 512_mask)(a, b, c, -1, OF_USUAL_ROUNDING)
#define OF_NOT_EQUAL 4
#if OF_COMPUTE == OF_FLOAT64
typedef long long of_quadwords __attribute__((vector_size(64)));
#define OF_NATIVE_ANY(m) \
    __builtin_ia32_cmpq512_mask((of_quadwords)(m), (of_quadwords){0}, OF_NOT_EQUAL, -1)
#else
#define OF_NATIVE_ANY(m) __builtin_ia32_cmpd512_mask(m, (of_mask){0}, OF_NOT_EQUAL, -1)
#ifdef __clang__
#define OF_NATIVE_PICK __builtin_ia32_permvarsf512
#else
#define OF_NATIVE_PICK __builtin_shuffle
#endif
#endif
#elif OF_VECTOR_BYTES == 32 && defined(__AVX__)
#define OF_NATIVE_MAX OF_X86(max, 256)
#define OF_NATIVE_MIN OF_X86(min, 256)
#define OF_NATIVE_SQRT OF_X86(sqrt, 256)
#define OF_NATIVE_ROUND OF_X86(round, 256)
#define OF_NATIVE_ANY(m) OF_X86(movmsk, 256)((of_vec)(m))
#ifdef __FMA__
#define OF_NATIVE_FMA OF_X86(vfmadd, 256)
#endif
#elif OF_VECTOR_BYTES == 16
#define OF_NATIVE_MAX OF_X86(max, )
#define OF_NATIVE_MIN OF_X86(min, )
#define OF_NATIVE_SQRT OF_X86(sqrt, )
#define OF_NATIVE_ANY(m) OF_X86(movmsk, )((of_vec)(m))
#ifdef __FMA__
#define OF_NATIVE_FMA OF_X86(vfmadd, )
#endif
#ifdef __SSE4_1__
#define OF_NATIVE_ROUND OF_X86(round, )
#endif
#endif

/* Clang retires its x86 builtins as it gains generic ones. */
#ifdef __has_builtin
#if __has_builtin(__builtin_elementwise_sqrt)
#undef OF_NATIVE_SQRT
#define OF_NATIVE_SQRT __builtin_elementwise_sqrt
#endif
#if __has_builtin(__builtin_elementwise_fma) && defined(OF_NATIVE_FMA)
#undef OF_NATIVE_FMA
#define OF_NATIVE_FMA __builtin_elementwise_fma
#endif
#endif

#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16

/* Assembly, since the NEON builtins differ between compilers and between their versions. */
#if OF_COMPUTE == OF_FLOAT32
#define OF_NEON(operand) "%" #operand ".4s"
#else
#define OF_NEON(operand) "%" #operand ".2d"
#endif
#define OF_NEON_RUN(instruction, ...)                      \
    __extension__({                                        \
        of_vec result;                                     \
        __asm__(instruction : "=w"(result) : __VA_ARGS__); \
        result;                                            \
    })
#define OF_NEON_UNARY(name, a) OF_NEON_RUN(name " " OF_NEON(0) "," OF_NEON(1), "w"(a))
#define OF_NEON_BINARY(name, a, b) \
    OF_NEON_RUN(name " " OF_NEON(0) "," OF_NEON(1) "," OF_NEON(2), "w"(a), "w"(b))
#define OF_TO_EVEN "frintn"
#define OF_DOWN "frintm"
#define OF_UP "frintp"
#define OF_TO_ZERO "frintz"

#define OF_NATIVE_KEEPS_NAN
#define OF_NATIVE_MAX(a, b) OF_NEON_BINARY("fmax", a, b)
#define OF_NATIVE_MIN(a, b) OF_NEON_BINARY("fmin", a, b)
#define OF_NATIVE_SQRT(a) OF_NEON_UNARY("fsqrt", a)
#define OF_NATIVE_ROUND(a, way) OF_NEON_UNARY(way, a)
#define OF_NATIVE_FMA(a, b, c) \
    OF_NEON_RUN("fmla " OF_NEON(0) "," OF_NEON(1) "," OF_NEON(2), "w"(a), "w"(b), "0"(c))
#define OF_NATIVE_ANY(m) ((of_mask)OF_NEON_RUN("umaxv %s0, %1.4s", "w"(m)))[0]

#endif
#endif

#endif
