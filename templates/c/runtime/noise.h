/* The random stream: Threefry-2x32 with 20 rounds (Salmon et al., 2011). It only adds, rotates and
 * xors 32-bit words, which every backend can do. */
#ifndef OF_NOISE_H
#define OF_NOISE_H

#include <stdint.h>

#define OF_NOISE_RUN 64

/* Fills whole runs of OF_NOISE_RUN, which lets the compiler use vectors. */
void of_make_noise(float *to, int64_t seed, int64_t word, int64_t first, int64_t stride,
                   int64_t count);

#endif
