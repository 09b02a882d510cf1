#include "noise.h"

/* A round waits for the one before, so four groups of lanes take turns. */
enum { NOISE_GROUP = OF_NOISE_RUN / 4 };

#define NOISE_EACH(step, x, y) (step(0, x, y), step(1, x, y), step(2, x, y), step(3, x, y))
#define NOISE_START(g, x, y) \
    (a[g] = lows[g * NOISE_GROUP + i] + x, b[g] = highs[g * NOISE_GROUP + i] + y)
#define NOISE_MIX(g, left, right) (a[g] += b[g], b[g] = (b[g] << (left) | b[g] >> (right)) ^ a[g])
#define NOISE_KEY(g, x, y) (a[g] += x, b[g] += y)
#define NOISE_END(g, x, y) \
    (to[done + g * NOISE_GROUP + i] = (float)(int32_t)(((a[g] & x) | (b[g] & y)) >> 8) * 0x1p-24f)
#define NOISE_ROUND(bits) NOISE_EACH(NOISE_MIX, bits, 32 - bits)
#define NOISE_ROUNDS(n, p, q, r, s)                                  \
    (NOISE_ROUND(p), NOISE_ROUND(q), NOISE_ROUND(r), NOISE_ROUND(s), \
     NOISE_EACH(NOISE_KEY, keys[(n) % 3], keys[((n) + 1) % 3] + (n)))

void of_make_noise(float *to, int64_t seed, int64_t word, int64_t first, int64_t stride,
                   int64_t count) {
    const uint32_t low = (uint32_t)seed, high = (uint32_t)((uint64_t)seed >> 32);
    const uint32_t keys[] = {low, high, low ^ high ^ 0x1bd11bda}, second = word ? UINT32_MAX : 0;
    for (int64_t done = 0; done < count; done += OF_NOISE_RUN) {
        uint32_t lows[OF_NOISE_RUN], highs[OF_NOISE_RUN];
        uint64_t counter = (uint64_t)first + (uint64_t)done * (uint64_t)stride;
        for (int i = 0; i < OF_NOISE_RUN; i++, counter += (uint64_t)stride)
            lows[i] = (uint32_t)counter, highs[i] = (uint32_t)(counter >> 32);
        for (int i = 0; i < NOISE_GROUP; i++) {
            uint32_t a[4], b[4];
            NOISE_EACH(NOISE_START, keys[0], keys[1]);
            NOISE_ROUNDS(1, 13, 15, 26, 6);
            NOISE_ROUNDS(2, 17, 29, 16, 24);
            NOISE_ROUNDS(3, 13, 15, 26, 6);
            NOISE_ROUNDS(4, 17, 29, 16, 24);
            NOISE_ROUNDS(5, 13, 15, 26, 6);
            NOISE_EACH(NOISE_END, ~second, second);
        }
    }
}
