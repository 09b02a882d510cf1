/* Attention with a running softmax. A task takes some panels of queries through all the keys, one
 * block at a time. What a panel gives depends on no other panel, and so not on the threads. */
#ifndef OF_ATTENTION_PANELS_H
#define OF_ATTENTION_PANELS_H

#include "attention_ranges.h"
#include "attention_rows.h"
#include "attention_tiles.h"

enum { TASK_PANELS = 512 / PANEL_QUERIES };

/* Below HUGE no sum overflows, though a factor or the softmax's divisor comes after it, and a
 * weight of 0 hides a value. From TINY on no product is denormal. Both are a float32's bits. */
#define HUGE_BITS ((127u + 40) << 23)
#define TINY_BITS ((127u - 50) << 23)

typedef struct {
    float largest;
    bool has_huge, has_tiny; /* NaN is huge, and 0 is not tiny */
} sizes;

typedef struct {
    running_softmax softmax;
    int64_t head, first, count;
    int vectors;
    float *queries, *sums; /* [depth, lanes] and [width, lanes] */
    float largest;         /* of its queries */
    bool goes_by_rows;
    const range *ranges[ATTENTION_OPERANDS];
} panel;

typedef struct {
    const attention *a;
    bool key_words, value_words; /* which products take pairs of bfloat16 */
    int64_t depth;               /* in floats or words */
    float *keys, *values, *scores, *operands, *lines, *queries, *sums;
    lookahead next_keys, next_values;
    struct {
        const char *data;
        int64_t queries, keys;
    } gathered[ATTENTION_OPERANDS]; /* what `operands` holds */
} panel_task;

static int64_t panel_memory_at(const attention *a, char *base, panel_task *t) {
    const int64_t depth = whole_vectors(a->depth), width = whole_vectors(a->width);
    const int64_t panels = of_min(a->items, TASK_PANELS);
    int64_t used = 0;
    t->keys = take_floats(base, &used, BLOCK_KEYS * depth);
    t->values = take_floats(base, &used, BLOCK_KEYS * width);
    t->scores = take_floats(base, &used, BLOCK_SCORES);
    t->operands = take_floats(base, &used, a->operands.count * BLOCK_SCORES);
    t->lines = take_floats(base, &used, OF_LANES * of_max(BLOCK_KEYS, of_max(depth, width)));
    t->queries = take_floats(base, &used, panels * PANEL_QUERIES * depth);
    t->sums = take_floats(base, &used, panels * PANEL_QUERIES * width);
    return used;
}

OF_INLINE sizes sizes_as(const bool in_words, const float *from, int64_t count) {
    of_vec largest[2] = {v_splat(0), v_splat(0)};
    of_vec_bits huge = {0}, tiny = {0}; /* in their top bits */
    for (int64_t i = 0; i < count; i += OF_LANES) {
        const of_vec_bits bits = (of_vec_bits)v_load(from + i);
        GEMM_UNROLL for (int half = 0; half <= in_words; half++) {
            const of_vec_bits size = bits << 16 * half & (in_words ? 0x7fff0000 : 0x7fffffff);
            largest[half] = v_at_least(largest[half], (of_vec)size);
            huge |= HUGE_BITS - size, tiny |= (size - TINY_BITS) & -size;
        }
    }
    return (sizes){largest_lane(v_at_least(largest[0], largest[1])), v_any((of_mask)huge >> 31),
                   v_any((of_mask)tiny >> 31)};
}

GEMM_OUTLINE sizes sizes_of(bool in_words, const float *from, int64_t count) {
    return ATTENTION_WORDS && in_words ? sizes_as(true, from, count) : sizes_as(false, from, count);
}

/* Queries or keys, as floats times their factor or as words without it. Rows of zeros follow. */
GEMM_OUTLINE void read_depths(const panel_task *t, float *to, matrix m, int64_t rows,
                              int64_t padded_rows, float factor) {
    const int64_t pitch = whole_vectors(t->depth), count = t->a->depth;
    fill_floats(to + rows * pitch, (padded_rows - rows) * pitch, 0);
    if (!t->key_words) {
        read_rows(to, m, rows, count, factor);
        return;
    }
    for (; rows--; m.data += m.row_bytes, to += pitch) {
        if (m.step == 1 && count == 2 * pitch) {
            for (int64_t i = 0; i < pitch; i += OF_LANES)
                v_store(to + i, (of_vec)gemm_load_words(m.data + i * sizeof(float)));
            continue;
        }
        v_store(to + pitch - OF_LANES, v_splat(0));
        if (m.step == 1) memcpy(to, m.data, (size_t)count * sizeof(of_bfloat16));
        else of_convert(to, OF_BFLOAT16, 1, m.data, OF_BFLOAT16, m.step, count);
    }
}

/* `item` counts through a group's heads first, since those often share a mask. */
GEMM_OUTLINE void start_panel(const panel_task *t, panel *p, int64_t group, int64_t item,
                              int64_t place) {
    const attention *a = t->a;
    p->head = group * a->group + item % a->group, p->first = item / a->group * PANEL_QUERIES;
    p->count = of_min(PANEL_QUERIES, a->queries - p->first);
    p->vectors = (int)of_ceil_div(p->count, OF_LANES);
    p->queries = t->queries + place * PANEL_QUERIES * t->depth;
    p->sums = t->sums + place * PANEL_QUERIES * whole_vectors(a->width);
    const int64_t lanes = p->vectors * OF_LANES;
    const matrix queries = matrix_of(a->q, p->head, p->first);
    for (int v = 0, i = 0; v < p->vectors; v++, i += OF_LANES) {
        read_depths(t, t->lines, matrix_from(queries, i, 0), of_min(OF_LANES, p->count - i),
                    OF_LANES, a->q_factor);
        gemm_transpose_lines(p->queries + i, lanes, t->lines, whole_vectors(t->depth), t->depth);
        p->softmax.top[v] = v_splat(-INFINITY), p->softmax.total[v] = v_splat(0);
    }
    const sizes found = sizes_of(t->key_words, p->queries, t->depth * lanes);
    p->largest = found.largest;
    p->goes_by_rows = found.has_huge || (t->key_words && found.has_tiny);
    fill_floats(p->sums, whole_vectors(a->width) * lanes, 0);
    for (int64_t n = 0; n < a->operands.count; n++)
        p->ranges[n] = ranges_of(&a->operands.items[n], a->ranges[n], p->head, item / a->group);
}

/* Lays a block of each operand out as the scores are. */
GEMM_OUTLINE void gather_operands(panel_task *t, const panel *p, int64_t first, int64_t keys) {
    const int64_t lanes = p->vectors * OF_LANES, pitch = whole_vectors(keys);
    for (int64_t n = 0; n < t->a->operands.count; n++) {
        const matrix m =
            matrix_from(matrix_of(&t->a->operands.items[n], p->head, p->first), 0, first);
        float *to = t->operands + n * BLOCK_SCORES;
        if (t->gathered[n].data == m.data && t->gathered[n].queries == p->count &&
            t->gathered[n].keys == keys)
            continue;
        t->gathered[n].data = m.data, t->gathered[n].queries = p->count, t->gathered[n].keys = keys;
        if (!m.row_bytes) {
            read_rows(t->lines, m, 1, keys, 1);
            for (int64_t j = 0; j < keys; j++) fill_floats(to + j * lanes, lanes, t->lines[j]);
        } else if (!m.step) {
            const matrix across = {m.data, m.dtype, 0, m.row_bytes / of_item_size(m.dtype)};
            read_rows(to, across, 1, p->count, 1);
            for (int64_t j = 1; j < keys; j++) gemm_copy(to + j * lanes, to, lanes);
        } else {
            for (int64_t i = 0; i < lanes; i += OF_LANES) {
                const int64_t rows = of_min(OF_LANES, p->count - i);
                read_rows(t->lines, matrix_from(m, i, 0), rows, keys, 1);
                fill_floats(t->lines + rows * pitch, (OF_LANES - rows) * pitch, 0);
                gemm_transpose_lines(to + i, lanes, t->lines, pitch, keys);
            }
        }
    }
}

/* Whether scores of at most `highest` would all get a weight of 0. */
OF_INLINE bool is_hidden(const panel *p, float highest) {
    if (highest == -INFINITY) return true;
    for (int v = 0; v < p->vectors; v++) {
        const of_mask vanishes = v_lt(highest - p->softmax.top[v], v_splat(-VANISHING));
        if (v_any(~vanishes & gemm_lane_mask(0, p->count - v * OF_LANES))) return false;
    }
    return true;
}

static bool is_hidden_from_all(const attention *a, const panel *panels, int64_t count,
                               int64_t first) {
    range scores;
    float steady[ATTENTION_STEADY];
    for (const panel *p = panels; p < panels + count; p++) {
        bound_block(a, p->ranges, first, RANGE_UNREAD, &scores, steady);
        if (!is_hidden(p, scores.high)) return false;
    }
    return true;
}

GEMM_OUTLINE void attend_block(panel_task *t, panel *p, int64_t first, int64_t keys,
                               float largest_key) {
    const attention *a = t->a;
    const int64_t lanes = p->vectors * OF_LANES, padded = (keys + 3) & -4;
    const float factor = t->key_words ? a->q_factor * a->k_factor : 1;
    const float limit = 1.001f * (float)a->depth * p->largest * largest_key * fabsf(factor);
    range scores;
    float steady[ATTENTION_STEADY];
    const bool is_steady =
        bound_block(a, p->ranges, first, (range){-limit, limit}, &scores, steady);
    if (is_hidden(p, scores.high)) return;

    multiply_block(t->key_words, p->vectors,
                   &(block_product){t->scores, t->keys, p->queries, padded, whole_vectors(t->depth),
                                    t->depth, 1, NULL, factor, &t->next_keys});
    if (is_steady) {
        a->formula->apply_steady(a->uniforms, t->scores, steady, keys * lanes);
    } else {
        gather_operands(t, p, first, keys);
        a->formula->apply(a->uniforms, t->scores, t->operands, BLOCK_SCORES, keys * lanes);
    }
    fill_floats(t->scores + keys * lanes, (padded - keys) * lanes, -INFINITY);
    of_vec kept[GEMM_VECTORS];
    weigh_block(t->value_words, &p->softmax, t->scores, padded, p->vectors, kept);
    multiply_block(t->value_words, p->vectors,
                   &(block_product){p->sums, t->values, t->scores, of_max((a->width + 1) & -2, 4),
                                    1, padded >> t->value_words, whole_vectors(a->width), kept, 1,
                                    &t->next_values});
}

GEMM_OUTLINE void finish_panel(const panel_task *t, panel *p) {
    const attention *a = t->a;
    const int64_t lanes = p->vectors * OF_LANES, width = whole_vectors(a->width);
    const matrix out = matrix_of(a->out, p->head, p->first);
    for (int v = 0, i = 0; v < p->vectors; v++, i += OF_LANES) {
        const of_vec total = p->softmax.total[v];
        const of_vec scale = a->is_guarded ? v_only_where(v_nonzero(total), 1 / total) : 1 / total;
        for (int64_t e = 0; e < a->width; e++)
            v_store(p->sums + e * lanes + i, v_load(p->sums + e * lanes + i) * scale);
        for (int64_t e = 0; e < width; e += OF_LANES)
            gemm_transpose_lines(t->lines + e, width, p->sums + e * lanes + i, lanes, OF_LANES);
        write_rows(matrix_from(out, i, 0), t->lines, of_min(OF_LANES, p->count - i), a->width);
    }
}

/* Of the block from `first` on, spread over that many tiles. */
OF_INLINE lookahead lookahead_at(matrix m, int64_t first, int64_t rows, int64_t count,
                                 int64_t tiles) {
    rows = m.step == 1 ? of_max(of_min(BLOCK_KEYS, rows - first), 0) : 0;
    return (lookahead){(uintptr_t)m.data + (uintptr_t)(first * m.row_bytes), m.row_bytes,
                       count * of_item_size(m.dtype), rows, of_ceil_div(rows, tiles)};
}

/* Returns false, with nothing written, if the keys or values are too small for words. */
GEMM_OUTLINE bool attend_in(panel_task *t, panel *panels, int64_t count) {
    const attention *a = t->a;
    const int64_t pitch = whole_vectors(t->depth), width = whole_vectors(a->width);
    const matrix k = matrix_of(a->k, panels->head, 0), v = matrix_of(a->v, panels->head, 0);
    for (int64_t first = 0; first < a->keys; first += BLOCK_KEYS) {
        /* Other hidden blocks are read, since 0 times an infinite value is NaN. */
        if (a->reads_cache && is_hidden_from_all(a, panels, count, first)) continue;
        const int64_t keys = of_min(BLOCK_KEYS, a->keys - first), padded = (keys + 3) & -4;
        read_depths(t, t->keys, matrix_from(k, first, 0), keys, padded, a->k_factor);
        const sizes of_keys = sizes_of(t->key_words, t->keys, keys * pitch);
        read_rows(t->values, matrix_from(v, first, 0), keys, a->width, 1);
        fill_floats(t->values + keys * width, (padded - keys) * width, 0);
        const sizes of_values = sizes_of(false, t->values, keys * width);
        if ((t->key_words && of_keys.has_tiny) || (t->value_words && of_values.has_tiny))
            return false;
        if (of_keys.has_huge || of_values.has_huge) {
            for (panel *p = panels; p < panels + count; p++) p->goes_by_rows = true;
            return true;
        }
        for (int64_t j = 0; t->value_words && j < padded; j += 2) {
            const float *two = t->values + j * width;
            for (int64_t e = 0; e < width; e += OF_LANES)
                v_store(t->values + j / 2 * width + e,
                        paired(v_load(two + e), v_load(two + width + e)));
        }
        const int64_t next = first + BLOCK_KEYS;
        t->next_keys = lookahead_at(k, next, a->keys, a->depth, count * (BLOCK_KEYS / GEMM_ROWS));
        t->next_values =
            lookahead_at(v, next, a->keys, a->width, count * of_ceil_div(a->width, GEMM_ROWS));
        for (panel *p = panels; p < panels + count; p++)
            if (!p->goes_by_rows) attend_block(t, p, first, keys, of_keys.largest);
    }
    for (panel *p = panels; p < panels + count; p++)
        if (!p->goes_by_rows) finish_panel(t, p);
    return true;
}

static void attend_panels(const attention *a, char *scratch, int64_t group, int64_t first,
                          int64_t count) {
    panel panels[TASK_PANELS];
    panel_task t = {.a = a};
    panel_memory_at(a, scratch, &t);
    for (bool words = ATTENTION_WORDS;; words = false) {
        t.key_words = words && a->q->dtype == OF_BFLOAT16 && a->k->dtype == OF_BFLOAT16;
        t.value_words = words && a->weights == OF_BFLOAT16 && a->v->dtype == OF_BFLOAT16;
        t.depth = t.key_words ? (a->depth + 1) / 2 : a->depth;
        for (int64_t i = 0; i < count; i++) start_panel(&t, &panels[i], group, first + i, i);
        if (attend_in(&t, panels, count)) break;
    }
    for (const panel *p = panels; p < panels + count; p++)
        for (int64_t i = 0; p->goes_by_rows && i < p->count; i += most_rows(a))
            attend_rows(a, scratch, p->head * a->queries + p->first + i,
                        of_min(most_rows(a), p->count - i), -INFINITY);
}

#endif
