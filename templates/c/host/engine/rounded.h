/* What fused formulas put between two steps. */
#ifndef OF_ROUNDED_H
#define OF_ROUNDED_H

#include "vec.h"

/* `x` as if it had been stored: a product that made it is not contracted with a sum that follows.
 */
OF_INLINE of_vec v_rounded(of_vec x) {
#if defined(__AVX512F__) || (defined(__AVX__) && OF_VECTOR_BYTES <= 32) || \
    (defined(__x86_64__) && OF_VECTOR_BYTES == 16)
    __asm__("" : "+v"(x));
#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
    return x;
}

#endif
