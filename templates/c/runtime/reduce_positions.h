/* ARGMAX and ARGMIN: the position of a row's first extreme, or of its first NaN. */
#ifndef OF_REDUCE_POSITIONS_H
#define OF_REDUCE_POSITIONS_H

#include "reducers.h"

/* Along a row, each line's extreme is found first, and only a line that sets a record is searched.
 */

OF_INLINE bool of_beats_max(of_wide x, of_wide best) { return !(x <= best || isnan((double)best)); }
OF_INLINE bool of_beats_min(of_wide x, of_wide best) { return !(x >= best || isnan((double)best)); }

/* Where `extreme` first is among a line's n values. */
OF_INLINE int64_t of_find(const of_real *line, int64_t n, of_real extreme) {
#if OF_REAL_BYTES == 1
    return (const of_real *)memchr(line, (uint8_t)extreme, (size_t)n) - line;
#else
    /* Backwards and without a branch. Any lane of two bytes or more holds a line's positions. */
    of_vec first = v_splat(OF_LINE), at = v_add(v_lane_numbers(), v_splat((of_real)(n - OF_LANES)));
    const of_vec wanted = v_splat(extreme);
#define OF_LOOK(i, at) \
    v_select(v_or(v_eq(v_load(line + (i)), wanted), v_isnan(v_load(line + (i)))), at, first)
    for (int64_t i = n - OF_LANES; i > 0; i -= OF_LANES, at = v_sub(at, v_splat(OF_LANES)))
        first = OF_LOOK(i, at);
    first = OF_LOOK(0, v_lane_numbers());
#undef OF_LOOK
    return (int64_t)of_finish_min((of_partial){first, first, first, first});
#endif
}

/* Across rows, a lane remembers the step of its extreme within a block of steps. Blocks are as long
 * as a lane can count, and are carried into 64-bit positions. */
enum { OF_POSITION_BLOCK = OF_REAL_BYTES == 1 ? 128 : 32768 };

typedef struct {
    of_mask recent[OF_LINE / OF_LANES]; /* -1 where this block has set no record */
    int64_t positions[OF_LINE];
} of_column_positions;

OF_INLINE void of_start_positions(of_column_positions *columns, int64_t n) {
    for (int64_t j = 0; j * OF_LANES < n; j++) columns->recent[j] = (of_mask){0} - 1;
    for (int64_t i = 0; i < n; i++) columns->positions[i] = 0;
}

OF_INLINE void of_track(of_vec *best, of_mask *recent, of_vec x, of_mask no_better, int64_t step) {
    const of_mask stays = v_or(no_better, v_isnan(*best));
    *best = v_blend_values(stays, *best, x);
    *recent = v_blend(stays, *recent, (of_mask){0} + (of_signed)(step & (OF_POSITION_BLOCK - 1)));
}
OF_INLINE void of_track_max(of_vec *best, of_mask *recent, of_vec x, int64_t step) {
    of_track(best, recent, x, v_le(x, *best), step);
}
OF_INLINE void of_track_min(of_vec *best, of_mask *recent, of_vec x, int64_t step) {
    of_track(best, recent, x, v_ge(x, *best), step);
}

OF_INLINE void of_carry_positions(of_column_positions *columns, int64_t n, int64_t step,
                                  int64_t count) {
    const int64_t in_block = step & (OF_POSITION_BLOCK - 1), vectors = of_ceil_div(n, OF_LANES);
    if (in_block != OF_POSITION_BLOCK - 1 && step != count - 1) return;
    for (int64_t j = 0; j < vectors; j++) {
        int64_t *positions = columns->positions + of_min(j * OF_LANES, of_max(n - OF_LANES, 0));
        for (int lane = 0; lane < of_min(n, OF_LANES); lane++) {
            const int64_t recent = OF_LANE(columns->recent[j], lane);
            if (recent >= 0) positions[lane] = step - in_block + recent;
        }
    }
    memset(columns->recent, -1, (size_t)vectors * sizeof(of_mask));
}

/* The results of n neighbouring rows. */
OF_INLINE void of_row_positions(const of_reduction *problem, int k, int64_t offset, int64_t n,
                                const int64_t *positions) {
    int64_t *to = (int64_t *)problem->operands[k].tensor->data + offset;
    for (int64_t i = 0; i < n; i++) to[i * problem->row_strides[k]] = positions[i];
}

#endif
