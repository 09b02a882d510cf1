#include "scatter.h"

#include <string.h>

#include "convert.h"
#include "copy.h"
#include "loops.h"
#include "shares.h"

enum { TO, INDEX, FROM, ONTO, OPERANDS };
/* A tile is neighbouring lines that one thread walks side by side. */
enum { RUN = 512, NARROW_TILE = 16, GROUP_BYTES = 32 };
/* A float32 sum of more terms than this drifts, when they all round the same way. */
enum { LONG_SUM = 4096 };

/* Element i goes to `to[i * step + index[i] * line_step]`. Steps count elements. */
typedef struct {
    int64_t step, line_step, index_step, from_step;
} steps;
typedef void (*updater)(void *to, const int64_t *index, const void *from, int64_t n, steps s);

/* When a whole run shares one index it is a dense update, in groups that compilers vectorise. */
#define UPDATER(name, T, result)                                                                   \
    static void name##_group(T *restrict to, const T *restrict from) {                             \
        for (size_t j = 0; j < GROUP_BYTES / sizeof(T); j++) to[j] = (T)result(to[j], from[j]);    \
    }                                                                                              \
    static inline void name##_one(T *place, const T *from) {                                       \
        T old, new;                                                                                \
        memcpy(&old, place, sizeof old);                                                           \
        memcpy(&new, from, sizeof new);                                                            \
        old = (T)result(old, new);                                                                 \
        memcpy(place, &old, sizeof old);                                                           \
    }                                                                                              \
    static void name(void *target, const int64_t *index, const void *source, int64_t n, steps s) { \
        enum { GROUP = GROUP_BYTES / sizeof(T) };                                                  \
        T *to = target;                                                                            \
        const T *from = source;                                                                    \
        int64_t i = 0;                                                                             \
        if (s.index_step == 0 && s.step == 1 && s.from_step == 1)                                  \
            for (; i + GROUP <= n; i += GROUP)                                                     \
                name##_group(to + *index * s.line_step + i, from + i);                             \
        if (s.step == 0 && s.line_step == 1 && s.index_step == 1)                                  \
            for (; i < n; i++) name##_one(to + index[i], from + i * s.from_step);                  \
        for (; i < n; i++)                                                                         \
            name##_one(to + i * s.step + index[i * s.index_step] * s.line_step,                    \
                       from + i * s.from_step);                                                    \
    }
#define SET(old, new) (new)
#define ADD(old, new) ((old) + (new))
#define EITHER(old, new) (((old) | (new)) != 0)
#define MUL(old, new) ((old) * (new))
/* NaN wins. Its test stands apart, so that the comparison needs no branch. */
#define LARGER(old, new) ((new) != (new) ? (new) : (new) > (old) ? (new) : (old))
#define SMALLER(old, new) ((new) != (new) ? (new) : (new) < (old) ? (new) : (old))
#define WHOLE_LARGER(old, new) ((new) > (old) ? (new) : (old))
#define WHOLE_SMALLER(old, new) ((new) < (old) ? (new) : (old))
UPDATER(set8, uint8_t, SET)
UPDATER(set16, uint16_t, SET)
UPDATER(set32, uint32_t, SET)
UPDATER(set64, uint64_t, SET)
UPDATER(add_bool, uint8_t, EITHER)
UPDATER(add8, uint8_t, ADD)
UPDATER(add16, uint16_t, ADD)
UPDATER(add32, uint32_t, ADD)
UPDATER(add64, uint64_t, ADD)
UPDATER(add_float32, float, ADD)
UPDATER(add_float64, double, ADD)
UPDATER(mul64, uint64_t, MUL)
UPDATER(mul_float32, float, MUL)
UPDATER(mul_float64, double, MUL)
UPDATER(max64, int64_t, WHOLE_LARGER)
UPDATER(max_float32, float, LARGER)
UPDATER(max_float64, double, LARGER)
UPDATER(min64, int64_t, WHOLE_SMALLER)
UPDATER(min_float32, float, SMALLER)
UPDATER(min_float64, double, SMALLER)

static updater updater_for(of_dtype dtype, int64_t combine) {
    static const updater wide[][3] = {{mul64, mul_float32, mul_float64},
                                      {max64, max_float32, max_float64},
                                      {min64, min_float32, min_float64}};
    if (combine >= OF_SCATTER_MUL)
        return wide[combine - OF_SCATTER_MUL][(dtype != OF_INT64) + (dtype == OF_FLOAT64)];
    const bool add = combine == OF_SCATTER_ADD;
    if (add && dtype == OF_BOOL) return add_bool;
    if (add && of_is_float(dtype)) return dtype == OF_FLOAT64 ? add_float64 : add_float32;
    switch (of_item_size(dtype)) {
    case 1: return add ? add8 : set8;
    case 2: return add ? add16 : set16;
    case 4: return add ? add32 : set32;
    default: return add ? add64 : set64;
    }
}

typedef struct {
    of_operand operands[OPERANDS];
    of_loop lines;
    int64_t along[OPERANDS]; /* strides along the dim */
    int64_t size, length;    /* of `to` and of the index, along the dim */
    int64_t tile;
    bool fills_lines; /* each line takes its part of `onto` just before it is updated */
    updater update;
    char *widened; /* NULL when `to` is updated in place */
    int64_t widened_bytes;
} scattering;

/* n elements of an operand, as the updater wants them. `*step` becomes their stride. */
static const void *fetch(const of_operand *operand, int64_t offset, int64_t *step, int64_t n,
                         void *buffer) {
    if (of_needs_no_conversion(operand)) return of_address(operand->tensor, offset);
    of_read(buffer, operand->dtype, operand->through, operand->tensor, offset, *step,
            *step ? n : 1);
    *step = *step != 0;
    return buffer;
}

static void update_run(const scattering *c, char *to, int64_t index_at, int64_t from_at, int64_t n,
                       steps s) {
    int64_t indices[RUN], values[RUN];
    const int64_t *index = fetch(&c->operands[INDEX], index_at, &s.index_step, n, indices);
    const void *from = fetch(&c->operands[FROM], from_at, &s.from_step, n, values);
    c->update(to, index, from, n, s);
}

/* Converts a tile between `to` and rows of `width` in the dtype of the sums. */
static void move_tile(const scattering *c, char *tile, char *wide, int64_t width, bool back) {
    const of_dtype dtype = c->operands[TO].tensor->dtype, sums = c->operands[TO].dtype;
    const int64_t rows = width == 1 ? 1 : c->size, n = width == 1 ? c->size : width;
    const int64_t step = width == 1 ? c->along[TO] : c->lines.strides[0][TO];
    for (int64_t row = 0; row < rows; row++) {
        char *narrow = tile + row * c->along[TO] * of_item_size(dtype);
        char *widened = wide + row * n * of_item_size(sums);
        if (back) of_convert(narrow, dtype, step, widened, sums, 1, n);
        else of_convert(widened, sums, 1, narrow, dtype, step, n);
    }
}

static void scatter_tile(const scattering *c, const int64_t *at, int64_t width, char *wide) {
    const of_tensor *to = c->operands[TO].tensor;
    const int64_t *along = c->along, *across = c->lines.strides[0];
    char *tile = of_address(to, at[TO]), *target = wide ? wide : tile;
    if (c->fills_lines)
        of_read(tile, to->dtype, to->dtype, c->operands[ONTO].tensor, at[ONTO], along[ONTO],
                c->size);
    if (wide) move_tile(c, tile, wide, width, false);
    const int64_t line_step = wide ? width : along[TO];
    const steps down = {0, line_step, along[INDEX], along[FROM]};
    const steps over = {wide ? 1 : across[TO], line_step, across[INDEX], across[FROM]};
    for (int64_t k = 0; k < c->length; k += width == 1 ? RUN : 1)
        update_run(c, target, at[INDEX] + k * along[INDEX], at[FROM] + k * along[FROM],
                   width == 1 ? of_min(RUN, c->length - k) : width, width == 1 ? down : over);
    if (wide) move_tile(c, tile, wide, width, true);
}

static void scatter_tiles(const void *closure, int64_t first, int64_t stop, int worker) {
    const scattering *c = closure;
    const int64_t columns = c->lines.shape[0], per_row = of_ceil_div(columns, c->tile);
    char *wide = c->widened ? c->widened + worker * c->widened_bytes : NULL;
    for (int64_t unit = first; unit < stop; unit++) {
        const int64_t column = unit % per_row * c->tile;
        int64_t at[OF_MAX_OPERANDS];
        of_loop_offsets(&c->lines, 0, unit / per_row * columns + column, at);
        scatter_tile(c, at, of_min(c->tile, columns - column), wide);
    }
}

static int64_t size_along(const of_tensor *t, int64_t dim) { return t->rank ? t->shape[dim] : 1; }

/* The dtype that a place is updated in. */
static of_dtype working_dtype(const of_tensor *to, int64_t combine, bool is_long) {
    if (combine == OF_SCATTER_SET || to->dtype == OF_FLOAT64) return to->dtype;
    if (!of_is_float(to->dtype)) return combine == OF_SCATTER_ADD ? to->dtype : OF_INT64;
    return is_long && combine == OF_SCATTER_ADD ? OF_FLOAT64 : OF_FLOAT32;
}

/* Whether some place seems to get a long sum. It counts a sample of each line's indices in hashed
 * buckets: one from each stretch, at an irregular offset so that no period hides from it. */
static bool has_long_sum(const scattering *c) {
    enum { STRETCH_BITS = 6, STRETCH = 1 << STRETCH_BITS, BUCKET_BITS = 12 };
    const uint64_t golden = 0x9e3779b97f4a7c15u;
    int64_t at[OF_MAX_OPERANDS], previous = 0;
    for (int64_t line = 0; line < c->lines.total; line++, previous = at[INDEX]) {
        of_loop_offsets(&c->lines, 0, line, at);
        if (line && at[INDEX] == previous) continue;
        uint8_t counts[1 << BUCKET_BITS] = {0};
        for (int64_t start = 0; start + STRETCH <= c->length; start += STRETCH) {
            const int64_t k = start + (int64_t)((uint64_t)start * golden >> (64 - STRETCH_BITS));
            int64_t index;
            of_read(&index, OF_INT64, OF_INT64, c->operands[INDEX].tensor,
                    at[INDEX] + k * c->along[INDEX], 1, 1);
            const uint64_t bucket = (uint64_t)index * golden >> (64 - BUCKET_BITS);
            if (++counts[bucket] > LONG_SUM / STRETCH / 2) return true;
        }
    }
    return false;
}

/* How many lines a worker holds widened at once: what fits the cache, but more if that would
 * waste most of each cache line of `to`. */
static int64_t widened_lines(const of_tensor *to, int64_t dim) {
    enum { CACHED_ELEMENTS = 1 << 16, MOST_ELEMENTS = 1 << 20 };
    const int64_t size = size_along(to, dim);
    if (to->rank == 0 || (to->strides[dim] == 1 && size > RUN)) return 1;
    const int64_t fewest = of_max(of_min(NARROW_TILE, MOST_ELEMENTS / size), 1);
    return of_min(of_max(CACHED_ELEMENTS / size, fewest), of_numel(to) / size);
}

static int64_t widened_bytes(const of_tensor *to, int64_t dim, of_dtype dtype) {
    const int64_t bytes = widened_lines(to, dim) * size_along(to, dim) * of_item_size(dtype);
    return of_ceil_div(bytes, OF_SCRATCH_ALIGNMENT) * OF_SCRATCH_ALIGNMENT;
}

int64_t of_scatter_scratch(int threads, const of_tensor *to, int64_t dim, const of_tensor *index,
                           int64_t combine) {
    const of_dtype dtype = working_dtype(to, combine, size_along(index, dim) > LONG_SUM);
    if (dtype == to->dtype || of_numel(to) == 0) return 0;
    /* No such tensor can be allocated, and the product below would overflow. */
    if (of_numel(to) > INT64_MAX / 16 / threads) return INT64_MAX / 2;
    return (of_numel(to) > size_along(to, dim) ? threads : 1) * widened_bytes(to, dim, dtype);
}

/* Lines go side by side when they interleave in `to`, or are too short to be worth a run each. */
static int64_t tile_width(const scattering *c, int threads) {
    const int64_t columns = c->lines.shape[0];
    if (columns < 4 || (c->along[TO] == 1 && c->length >= of_min(columns, 8))) return 1;
    const int64_t wanted = of_ceil_div(threads, c->lines.total / columns);
    const int64_t tiles = of_max(wanted, of_ceil_div(columns, RUN));
    return of_ceil_div(of_ceil_div(columns, tiles), NARROW_TILE) * NARROW_TILE;
}

void of_scatter(const of_context *context, const of_tensor *to, const of_tensor *onto,
                const of_tensor *from, int64_t dim, const of_tensor *index, int64_t combine) {
    if (of_numel(index) == 0 || of_numel(to) == 0) {
        of_copy(context, to, onto);
        return;
    }
    scattering c = {
        .operands = {[INDEX] = {index, OF_INT64, OF_INT64}, [ONTO] = {onto, to->dtype, to->dtype}},
        .size = size_along(to, dim),
        .length = size_along(index, dim),
    };
    const of_tensor *const tensors[OPERANDS] = {to, index, from, onto};
    of_loop_start(&c.lines, OPERANDS);
    for (int64_t d = to->rank - 1; d >= 0; d--) {
        int64_t strides[OPERANDS];
        for (int k = 0; k < OPERANDS; k++)
            strides[k] = of_broadcast_stride(tensors[k], to->rank, d);
        if (d == dim) memcpy(c.along, strides, sizeof strides);
        else of_loop_add(&c.lines, index->shape[d], strides);
    }
    of_loop_finish(&c.lines);
    const bool may_be_long = c.length > LONG_SUM &&
                             working_dtype(to, combine, true) != working_dtype(to, combine, false);
    const of_dtype dtype = working_dtype(to, combine, may_be_long && has_long_sum(&c));
    c.operands[TO] = (of_operand){to, dtype, dtype};
    c.operands[FROM] = (of_operand){from, dtype, to->dtype};
    c.update = updater_for(dtype, combine);
    c.tile = tile_width(&c, context->threads);
    if (dtype != to->dtype) {
        c.tile = of_min(c.tile, widened_lines(to, dim));
        c.widened = context->scratch;
        c.widened_bytes = c.lines.total > 1 ? widened_bytes(to, dim, dtype) : 0;
    }
    c.fills_lines = c.tile == 1 && c.along[TO] == 1 && c.size >= 64 &&
                    (c.along[ONTO] == 0 || c.along[ONTO] == 1) &&
                    c.lines.total >= context->threads && c.lines.total * c.size == of_numel(to);
    if (!c.fills_lines) of_copy(context, to, onto);

    const int64_t columns = c.lines.shape[0];
    const double per_line =
        6 * (double)c.length + (c.fills_lines || c.widened ? (double)c.size : 0);
    of_share(context, c.lines.total / columns * of_ceil_div(columns, c.tile),
             64 + per_line * (double)of_min(c.tile, columns), scatter_tiles, &c);
}
