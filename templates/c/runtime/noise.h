/* The random stream: Threefry-2x32 with 20 rounds (Salmon et al., 2011). It only adds, rotates and
 * xors 32-bit words, which every backend can do. Part of convert.c. */

enum { NOISE_LANES = 32 };

#define NOISE_ROUND(bits) (a += b, b = (b << (bits) | b >> (32 - (bits))) ^ a)
#define NOISE_ROUNDS(n, p, q, r, s)                                                      \
    (NOISE_ROUND(p), NOISE_ROUND(q), NOISE_ROUND(r), NOISE_ROUND(s), a += keys[(n) % 3], \
     b += keys[((n) + 1) % 3] + (n))

/* Fills whole groups of NOISE_LANES, which lets the compiler use vectors. */
static void make_noise(float *to, int64_t seed, int64_t word, int64_t first, int64_t stride,
                       int64_t count) {
    const uint32_t low = (uint32_t)seed, high = (uint32_t)((uint64_t)seed >> 32);
    const uint32_t keys[] = {low, high, low ^ high ^ 0x1bd11bda}, second = word ? UINT32_MAX : 0;
    for (int64_t done = 0; done < count; done += NOISE_LANES) {
        uint64_t counter = (uint64_t)first + (uint64_t)done * (uint64_t)stride;
        for (int i = 0; i < NOISE_LANES; i++, counter += (uint64_t)stride) {
            uint32_t a = (uint32_t)counter + keys[0], b = (uint32_t)(counter >> 32) + keys[1];
            NOISE_ROUNDS(1, 13, 15, 26, 6);
            NOISE_ROUNDS(2, 17, 29, 16, 24);
            NOISE_ROUNDS(3, 13, 15, 26, 6);
            NOISE_ROUNDS(4, 17, 29, 16, 24);
            NOISE_ROUNDS(5, 13, 15, 26, 6);
            to[done + i] = (float)(int32_t)(((a & ~second) | (b & second)) >> 8) * 0x1p-24f;
        }
    }
}
