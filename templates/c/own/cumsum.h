/* Running sums along a dim. Floats are summed in float64, and each result is rounded from that. */
#ifndef OF_CUMSUM_H
#define OF_CUMSUM_H

#include "copy.h"
#include "pieces.h"
#include "rules.h"
#include "shares.h"

/* Both tensors are row-major [outer, length, inner]. They may be the same one. */
typedef struct {
    const of_tensor *out, *source;
    int64_t length, inner, tiles;
} cumsum_job;

#if (OF_COMPUTE == OF_FLOAT32 || OF_COMPUTE == OF_INT32 || OF_COMPUTE == OF_INT64) && \
    !defined(OF_PORTABLE)

#if OF_IS_FLOAT
typedef piece_totals cumsum_sums;
typedef int64_t cumsum_lane;
#elif OF_COMPUTE == OF_INT32
typedef uint32_t cumsum_sums __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef int32_t cumsum_lane;
#else
typedef uint64_t cumsum_sums __attribute__((vector_size(OF_VECTOR_BYTES)));
typedef int64_t cumsum_lane;
#endif

#define CUMSUM_FOUR(f, lane, by) f(lane, by), f(lane + 1, by), f(lane + 2, by), f(lane + 3, by)
#if PIECE_LANES == 2
#define CUMSUM_EACH_LANE(f, by) f(0, by), f(1, by)
#elif PIECE_LANES == 4
#define CUMSUM_EACH_LANE(f, by) CUMSUM_FOUR(f, 0, by)
#elif PIECE_LANES == 8
#define CUMSUM_EACH_LANE(f, by) CUMSUM_FOUR(f, 0, by), CUMSUM_FOUR(f, 4, by)
#else
#define CUMSUM_EACH_LANE(f, by) \
    CUMSUM_FOUR(f, 0, by), CUMSUM_FOUR(f, 4, by), CUMSUM_FOUR(f, 8, by), CUMSUM_FOUR(f, 12, by)
#endif
#define CUMSUM_EARLIER(lane, by) ((lane) < (by) ? PIECE_LANES : (lane) - (by))
#define CUMSUM_ONLY(lane, chosen) (chosen)
/* Lane number PIECE_LANES is a zero. */
#ifdef __clang__
#define CUMSUM_PICK(v, f, by) __builtin_shufflevector(v, (cumsum_sums){0}, CUMSUM_EACH_LANE(f, by))
#else
typedef cumsum_lane cumsum_lanes __attribute__((vector_size(OF_VECTOR_BYTES)));
#define CUMSUM_PICK(v, f, by) \
    __builtin_shuffle(v, (cumsum_sums){0}, (cumsum_lanes){CUMSUM_EACH_LANE(f, by)})
#endif

/* Scans whole registers, and returns how many elements that was. */
static inline int64_t cumsum_scan_vectors(of_real *to, const of_real *from, int64_t count,
                                          piece_total *total) {
    cumsum_sums before = (cumsum_sums)(*total - (piece_totals){0});
    int64_t i = 0;
    for (; i + PIECE_LANES <= count; i += PIECE_LANES) {
        cumsum_sums sums = (cumsum_sums)piece_widen(from + i);
        sums += CUMSUM_PICK(sums, CUMSUM_EARLIER, 1);
        if (PIECE_LANES > 2) sums += CUMSUM_PICK(sums, CUMSUM_EARLIER, 2);
        if (PIECE_LANES > 4) sums += CUMSUM_PICK(sums, CUMSUM_EARLIER, 4);
        if (PIECE_LANES > 8) sums += CUMSUM_PICK(sums, CUMSUM_EARLIER, 8);
        piece_narrow(to + i, (piece_totals)(before + sums));
        before += CUMSUM_PICK(sums, CUMSUM_ONLY, PIECE_LANES - 1);
    }
    *total = (piece_total)before[0];
    return i;
}

#else
#define cumsum_scan_vectors(to, from, count, total) 0
#endif

/* float64 has nothing wider to be summed in. So its totals start again from 0 after PIECE terms,
 * and those of the blocks before are added to each result. */
enum { CUMSUM_IN_BLOCKS = OF_COMPUTE == OF_FLOAT64 };

static void cumsum_rows(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const cumsum_job *job = closure;
    of_real buffer[PIECE];
    for (int64_t row = first; row < end; row++) {
        piece_total total = 0;
        of_real before = 0;
        for (int64_t done = 0; done < job->length; done += PIECE) {
            const int64_t at = row * job->length + done, count = of_min(PIECE, job->length - done);
            const of_real *from = piece_read(buffer, job->source, job->out->dtype, at, 1, count);
            of_real *to = piece_target(buffer, job->out, at);
            for (int64_t i = cumsum_scan_vectors(to, from, count, &total); i < count; i++)
                to[i] = (of_real)(total = piece_add(total, from[i]));
            if (CUMSUM_IN_BLOCKS) {
                for (int64_t i = 0; done && i < count; i++) to[i] += before;
                before = to[count - 1], total = 0;
            }
            piece_write(job->out, at, to, count);
        }
    }
}

static inline void cumsum_add_row(of_real *to, const of_real *from, piece_total *totals,
                                  int64_t count) {
    int64_t i = 0;
    for (; i + PIECE_LANES <= count; i += PIECE_LANES) {
#if OF_IS_FLOAT
        const piece_totals sums = piece_load(totals + i) + piece_widen(from + i);
#else
        const piece_totals sums = v_add(piece_load(totals + i), piece_widen(from + i));
#endif
        piece_store(totals + i, sums);
        piece_narrow(to + i, sums);
    }
    for (; i < count; i++) to[i] = (of_real)(totals[i] = piece_add(totals[i], from[i]));
}

/* A tile is up to PIECE neighbouring columns. Short rows are converted several at a time. */
static void cumsum_tiles(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const cumsum_job *job = closure;
    const int64_t together = of_max(1, PIECE / job->inner);
    of_real buffer[PIECE];
    piece_total totals[PIECE];
    of_real before[CUMSUM_IN_BLOCKS ? PIECE : 1];
    for (int64_t tile = first; tile < end; tile++) {
        const int64_t column = tile % job->tiles * PIECE;
        const int64_t width = of_min(PIECE, job->inner - column);
        memset(totals, 0, (size_t)width * sizeof *totals);
        for (int64_t row = 0, block = 0; row < job->length; row += together) {
            const int64_t at = (tile / job->tiles * job->length + row) * job->inner + column;
            const int64_t count = of_min(together, job->length - row) * width;
            const of_real *from = piece_read(buffer, job->source, job->out->dtype, at, 1, count);
            of_real *to = piece_target(buffer, job->out, at);
            for (int64_t i = 0; i < count; i += width)
                cumsum_add_row(to + i, from + i, totals, width);
            for (int64_t i = 0; CUMSUM_IN_BLOCKS && block && i < count; i += width)
                for (int64_t j = 0; j < width; j++) to[i + j] += before[j];
            if (CUMSUM_IN_BLOCKS && row + together - block >= PIECE) {
                memcpy(before, to + count - width, (size_t)width * sizeof *before);
                memset(totals, 0, (size_t)width * sizeof *totals);
                block = row + together;
            }
            piece_write(job->out, at, to, count);
        }
    }
}

static int64_t cumsum_scratch(int threads, const of_tensor *out, const of_tensor *source,
                              int64_t dim) {
    (void)threads, (void)out, (void)source, (void)dim;
    return 0;
}

static void cumsum_run(const of_context *context, const of_tensor *out, const of_tensor *source,
                       int64_t dim) {
    if (of_numel(out) == 0) return;
    if (!of_is_row_major(source)) {
        of_copy(context, out, source);
        source = out;
    }
    const int64_t length = out->shape[dim], inner = piece_inner(out, dim);
    const cumsum_job job = {out, source, length, inner, of_ceil_div(inner, PIECE)};
    of_share(context, of_numel(out) / length / inner * job.tiles,
             2 * (double)(length * of_min(inner, PIECE)), inner == 1 ? cumsum_rows : cumsum_tiles,
             &job);
}

#endif
