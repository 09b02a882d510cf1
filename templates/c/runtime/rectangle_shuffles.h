/* Moves rectangles of one size of element with vector shuffles. rectangle.c includes it once for
 * each size, with ITEM as an unsigned integer of ITEM_BYTES. In a transposition, element (r, c) is
 * at to[r * to_row + c] and at from[c * from_row + r]. */

#define SIDE (16 / ITEM_BYTES)
#define item SIZED(item)
#define narrow SIZED(narrow)
#define wide SIZED(wide)
typedef ITEM item __attribute__((aligned(1), may_alias));
typedef ITEM narrow __attribute__((vector_size(16), aligned(1), may_alias));
typedef ITEM wide __attribute__((vector_size(WIDE_BYTES), aligned(1), may_alias));

/* SIDE rows of one vector. Shuffles work within 16 bytes, so each further 16 bytes of a vector are
 * loaded from SIDE rows on. Interleaving the two halves of a square log2(SIDE) times turns it. */
#define DEFINE_BLOCK(name, vector, load, each_lane)                                         \
    ALWAYS_INLINE void name(item *to, int64_t to_row, const item *from, int64_t from_row) { \
        vector rows[SIDE], mixed[SIDE];                                                     \
        UNROLLED for (int i = 0; i < SIDE; i++) rows[i] =                                   \
            (vector)load((const char *)(from + i * from_row), 16 * from_row);               \
        UNROLLED for (int round = 1; round < SIDE; round *= 2) {                            \
            enum { LANES = sizeof(vector) / ITEM_BYTES };                                   \
            UNROLLED for (int i = 0; i < SIDE / 2; i++) {                                   \
                const vector a = rows[i], b = rows[i + SIDE / 2];                           \
                mixed[2 * i] = __builtin_shufflevector(a, b, each_lane(LOW, 0));            \
                mixed[2 * i + 1] = __builtin_shufflevector(a, b, each_lane(HIGH, 0));       \
            }                                                                               \
            UNROLLED for (int i = 0; i < SIDE; i++) rows[i] = mixed[i];                     \
        }                                                                                   \
        UNROLLED for (int i = 0; i < SIDE; i++) * (vector *)(to + i * to_row) = rows[i];    \
    }
#define LOW(i) ((i) / SIDE * SIDE + (i) % SIDE / 2 + (i) % 2 * LANES)
#define HIGH(i) (LOW(i) + SIDE / 2)
DEFINE_BLOCK(SIZED(narrow_block), narrow, load_piece, EACH_OF_PIECE)
DEFINE_BLOCK(SIZED(wide_block), wide, load_pieces, EACH_OF_WIDE)

/* The last blocks overlap the ones before, so both sides must be at least SIDE. */
static void SIZED(transpose)(char *to, int64_t to_row, const char *from, int64_t from_row,
                             int64_t rows, int64_t count) {
    const bool is_wide = count * ITEM_BYTES >= WIDE_BYTES;
    const int64_t width = is_wide ? WIDE_BYTES / ITEM_BYTES : SIDE;
    for (int64_t left = 0; left < count; left += width) {
        const int64_t c = of_min(left, count - width);
        for (int64_t top = 0; top < rows; top += SIDE) {
            const int64_t r = of_min(top, rows - SIDE);
            item *out = (item *)to + r * to_row + c;
            const item *in = (const item *)from + c * from_row + r;
            if (is_wide) SIZED(wide_block)(out, to_row, in, from_row);
            else SIZED(narrow_block)(out, to_row, in, from_row);
        }
    }
}

/* With 2 to 4 elements on one side, loops of a fixed length leave the shuffles to the compiler. */
#define GROUP (GROUP_BYTES / ITEM_BYTES)

ALWAYS_INLINE void SIZED(interleave)(item *restrict to, const item *restrict from, int64_t from_row,
                                     int n) {
    for (int i = 0; i < GROUP; i++) {
        to[i * n] = from[i];
        to[i * n + 1] = from[from_row + i];
        if (n > 2) to[i * n + 2] = from[2 * from_row + i];
        if (n > 3) to[i * n + 3] = from[3 * from_row + i];
    }
}

ALWAYS_INLINE void SIZED(deinterleave)(item *to, int64_t to_row, const item *from, int n) {
    ITEM apart[4][GROUP];
    for (int i = 0; i < GROUP; i++) {
        apart[0][i] = from[i * n];
        apart[1][i] = from[i * n + 1];
        if (n > 2) apart[2][i] = from[i * n + 2];
        if (n > 3) apart[3][i] = from[i * n + 3];
    }
    UNROLLED for (int r = 0; r < n; r++) memcpy(to + r * to_row, apart[r], sizeof apart[r]);
}

#define EACH_GROUP(length, statement)                      \
    for (int64_t next = 0; next < length; next += GROUP) { \
        const int64_t at = of_min(next, length - GROUP);   \
        statement;                                         \
    }                                                      \
    return true

/* False where neither side is so short. */
static bool SIZED(transpose_thin)(char *restrict target, int64_t to_row,
                                  const char *restrict source, int64_t from_row, int64_t rows,
                                  int64_t count) {
    item *to = (item *)target;
    const item *from = (const item *)source;
    switch (to_row == count && rows >= GROUP ? count : 0) {
    case 2: EACH_GROUP(rows, SIZED(interleave)(to + 2 * at, from + at, from_row, 2));
    case 3: EACH_GROUP(rows, SIZED(interleave)(to + 3 * at, from + at, from_row, 3));
    case 4: EACH_GROUP(rows, SIZED(interleave)(to + 4 * at, from + at, from_row, 4));
    }
    switch (from_row == rows && count >= GROUP && rows < of_max(SIDE, 4) ? rows : 0) {
    case 2: EACH_GROUP(count, SIZED(deinterleave)(to + at, to_row, from + 2 * at, 2));
    case 3: EACH_GROUP(count, SIZED(deinterleave)(to + at, to_row, from + 3 * at, 3));
    case 4: EACH_GROUP(count, SIZED(deinterleave)(to + at, to_row, from + 4 * at, 4));
    }
    return false;
}

ALWAYS_INLINE void SIZED(reverse_group)(item *restrict to, const item *restrict from) {
    for (int i = 0; i < GROUP; i++) to[i] = from[-i];
}

/* Rows of GROUP or more, each read backwards. */
static void SIZED(reverse)(char *to, int64_t to_row, const char *from, int64_t from_row,
                           int64_t rows, int64_t count) {
    const int64_t end = count - GROUP;
    for (int64_t r = 0; r < rows; r++) {
        item *out = (item *)to + r * to_row;
        const item *in = (const item *)from + r * from_row;
        for (int64_t i = 0; i < end; i += GROUP) SIZED(reverse_group)(out + i, in - i);
        SIZED(reverse_group)(out + end, in - end);
    }
}

/* Rows of 2 to 4, such as the borders of an image. */
static void SIZED(copy_thin)(char *to, int64_t to_row, const char *from, int64_t from_row,
                             int64_t from_step, int64_t rows, int64_t count) {
    for (int64_t r = 0; r < rows; r++) {
        item *out = (item *)to + r * to_row;
        const item *in = (const item *)from + r * from_row;
        out[0] = in[0], out[1] = in[from_step];
        if (count > 2) out[2] = in[2 * from_step];
        if (count > 3) out[3] = in[3 * from_step];
    }
}

static const shuffles SIZED(shuffles) = {SIZED(transpose), SIZED(transpose_thin), SIZED(reverse),
                                         SIZED(copy_thin)};

#undef ITEM
#undef ITEM_BYTES
#undef EACH_OF_PIECE
#undef SIDE
#undef GROUP
#undef item
#undef narrow
#undef wide
