/* Transposes rectangles of 4-byte elements with vector shuffles. Part of rectangle.c.
 * Throughout, element (r, c) is at to[r * to_row + c] and at from[c * from_row + r]. */

typedef uint32_t word __attribute__((may_alias));
/* Floats, for their shuffles. Nothing is computed, so every bit is kept. */
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

#ifdef __AVX__
enum { WORDS = 8 };
typedef float words __attribute__((vector_size(32), aligned(4), may_alias));
#define SHUFFLE(a, b, i, j, k, l)                                                               \
    __builtin_shufflevector(a, b, LANE(i), LANE(j), LANE(k), LANE(l), LANE(i) + 4, LANE(j) + 4, \
                            LANE(k) + 4, LANE(l) + 4)
#define LANE(i) ((i) / 4 * 8 + (i) % 4)
/* Shuffles work within halves, so the second half is loaded from four rows on. */
static inline words load_quads(const word *from, int64_t from_row) {
    const quad first = *(const quad *)from;
    return __builtin_ia32_vinsertf128_ps256(
        __builtin_shufflevector(first, first, 0, 1, 2, 3, -1, -1, -1, -1),
        *(const quad *)(from + 4 * from_row), 1);
}
#else
enum { WORDS = 4 };
typedef quad words;
#define SHUFFLE __builtin_shufflevector
#define load_quads(from, from_row) (*(const quad *)(from))
#endif

/* Four rows of WORDS. */
static inline void transpose_block(word *to, int64_t to_row, const word *from, int64_t from_row) {
    const words a = load_quads(from, from_row), b = load_quads(from + from_row, from_row);
    const words x = load_quads(from + 2 * from_row, from_row);
    const words y = load_quads(from + 3 * from_row, from_row);
    const words ab0 = SHUFFLE(a, b, 0, 4, 1, 5), ab1 = SHUFFLE(a, b, 2, 6, 3, 7);
    const words xy0 = SHUFFLE(x, y, 0, 4, 1, 5), xy1 = SHUFFLE(x, y, 2, 6, 3, 7);
    *(words *)to = SHUFFLE(ab0, xy0, 0, 1, 4, 5);
    *(words *)(to + to_row) = SHUFFLE(ab0, xy0, 2, 3, 6, 7);
    *(words *)(to + 2 * to_row) = SHUFFLE(ab1, xy1, 0, 1, 4, 5);
    *(words *)(to + 3 * to_row) = SHUFFLE(ab1, xy1, 2, 3, 6, 7);
}

/* The last blocks overlap the ones before, so the tile must hold at least one. */
static void transpose_tile(word *to, int64_t to_row, const word *from, int64_t from_row,
                           int64_t rows, int64_t count) {
    const int64_t end = count - WORDS;
    for (int64_t next = 0; next < rows; next += 4) {
        const int64_t r = of_min(next, rows - 4);
        word *out = to + r * to_row;
        for (int64_t c = 0; c < end; c += WORDS)
            transpose_block(out + c, to_row, from + c * from_row + r, from_row);
        transpose_block(out + end, to_row, from + end * from_row + r, from_row);
    }
}

/* Walks down strips as wide as a cache line, which reads a few rows of the source in order. Rows
 * that are whole pages apart compete for one cache set, so their tiles are turned in a buffer. */
static void transpose_words(word *to, int64_t to_row, const word *from, int64_t from_row,
                            int64_t rows, int64_t count) {
    enum { LINE = 16, PAGE = 1024, SIDE = 64, PITCH = SIDE + 8, TALL = 1024, CACHED = 1 << 21 };
    _Alignas(64) word buffer[SIDE * PITCH];
    const bool buffered = from_row % PAGE == 0 && to_row % (PAGE / 4) == 0;
    const bool is_small = rows * count <= SIDE * SIDE;
    const int64_t width = buffered || is_small ? SIDE : rows * count > CACHED ? 2 * LINE : LINE;
    const int64_t height = buffered ? SIDE : TALL;
    for (int64_t top = 0; top < rows; top += TALL) {
        for (int64_t left = 0; left < count; left += width) {
            const int64_t c = of_min(left, count - WORDS), n = of_min(width, count - c);
            for (int64_t next = top; next < of_min(top + TALL, rows); next += height) {
                const int64_t r = of_min(next, rows - 4), m = of_min(height, rows - r);
                word *out = to + r * to_row + c;
                const word *in = from + c * from_row + r;
                if (!buffered) {
                    transpose_tile(out, to_row, in, from_row, m, n);
                    continue;
                }
                for (int64_t i = 0; i < n; i += WORDS) {
                    const int64_t at = of_min(i, n - WORDS);
                    transpose_tile(buffer + at, PITCH, in + at * from_row, from_row, m, WORDS);
                }
                copy_runs((char *)out, 4 * to_row, (const char *)buffer, 4 * PITCH, m, 4 * n);
            }
        }
    }
}

/* With 2 to 4 elements on one side, loops of a fixed length leave the shuffles to the compiler. */
enum { GROUP = 8 };

static inline __attribute__((always_inline)) void
interleave(word *restrict to, const word *restrict from, int64_t from_row, int n) {
    for (int i = 0; i < GROUP; i++) {
        to[i * n] = from[i];
        to[i * n + 1] = from[from_row + i];
        if (n > 2) to[i * n + 2] = from[2 * from_row + i];
        if (n > 3) to[i * n + 3] = from[3 * from_row + i];
    }
}

static inline __attribute__((always_inline)) void deinterleave(word *to, int64_t to_row,
                                                               const word *from, int n) {
    word apart[3][GROUP];
    for (int i = 0; i < GROUP; i++) {
        apart[0][i] = from[i * n];
        apart[1][i] = from[i * n + 1];
        if (n > 2) apart[2][i] = from[i * n + 2];
    }
#pragma GCC unroll 4
    for (int r = 0; r < n; r++) memcpy(to + r * to_row, apart[r], sizeof apart[r]);
}

#define EACH_GROUP(length, statement)                      \
    for (int64_t next = 0; next < length; next += GROUP) { \
        const int64_t at = of_min(next, length - GROUP);   \
        statement;                                         \
    }                                                      \
    return true

/* False where no shuffle fits. */
static bool shuffle_words(word *restrict to, int64_t to_row, const word *restrict from,
                          int64_t from_row, int64_t rows, int64_t count) {
    switch (to_row == count && rows >= GROUP ? count : 0) {
    case 2: EACH_GROUP(rows, interleave(to + 2 * at, from + at, from_row, 2));
    case 3: EACH_GROUP(rows, interleave(to + 3 * at, from + at, from_row, 3));
    case 4: EACH_GROUP(rows, interleave(to + 4 * at, from + at, from_row, 4));
    }
    switch (from_row == rows && count >= GROUP ? rows : 0) {
    case 2: EACH_GROUP(count, deinterleave(to + at, to_row, from + 2 * at, 2));
    case 3: EACH_GROUP(count, deinterleave(to + at, to_row, from + 3 * at, 3));
    }
    if (rows < 4 || count < WORDS) return false;
    transpose_words(to, to_row, from, from_row, rows, count);
    return true;
}

static inline void reverse_group(word *restrict to, const word *restrict from) {
    for (int i = 0; i < GROUP; i++) to[i] = from[-i];
}

/* Rows of GROUP or more, each read backwards. */
static void reverse_words(word *to, int64_t to_row, const word *from, int64_t from_row,
                          int64_t rows, int64_t count) {
    const int64_t end = count - GROUP;
    for (int64_t r = 0; r < rows; r++) {
        word *out = to + r * to_row;
        const word *in = from + r * from_row;
        for (int64_t i = 0; i < end; i += GROUP) reverse_group(out + i, in - i);
        reverse_group(out + end, in - end);
    }
}

/* Rows of 2 to 4, such as the borders of an image. */
static void copy_narrow_words(word *to, int64_t to_row, const word *from, int64_t from_row,
                              int64_t from_step, int64_t rows, int64_t count) {
    for (int64_t r = 0; r < rows; r++) {
        word *out = to + r * to_row;
        const word *in = from + r * from_row;
        out[0] = in[0], out[1] = in[from_step];
        if (count > 2) out[2] = in[2 * from_step];
        if (count > 3) out[3] = in[3 * from_step];
    }
}
