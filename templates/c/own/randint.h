/* What the steps of randint.low make, in one pass. */
#ifndef OF_RANDINT_H
#define OF_RANDINT_H

#include "noise.h"
#include "pieces.h"
#include "shares.h"

typedef struct {
    const of_tensor *out;
    int64_t low, span, seed;
    bool is_wide;
} randint_job;

static void randint_pieces(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const randint_job *job = closure;
    const int64_t all = of_numel(job->out), low = job->low, span = job->span;
    float rows[3][PIECE];
    int64_t drawn[PIECE];
    for (int64_t at = first * PIECE; at < of_min(end * PIECE, all); at += PIECE) {
        const int64_t count = of_min(PIECE, all - at);
        for (int row = 0; row < 2 + job->is_wide; row++)
            of_make_noise(rows[row], job->seed, 0, row * all + at, 1, count);
        for (int64_t i = 0; job->is_wide && i < count; i++) {
            const int64_t top =
                (int64_t)(rows[0][i] * 0x1p24f) << 24 | (int64_t)(rows[1][i] * 0x1p24f);
            drawn[i] = low + (top << 15 | (int64_t)(rows[2][i] * 0x1p15f)) % span;
        }
        /* A float64 quotient of such numbers is exact enough, and has a vector instruction. */
        for (int64_t run = 0; !job->is_wide && run < count; run += OF_NOISE_RUN)
            for (int64_t i = 0; i < OF_NOISE_RUN; i++) {
                const int32_t bits =
                    (int32_t)(rows[0][run + i] * 0x1p31f) | (int32_t)(rows[1][run + i] * 0x1p7f);
                drawn[run + i] = low + (bits - (int32_t)(bits / (double)span) * (int32_t)span);
            }
        of_convert(of_address(job->out, at), job->out->dtype, 1, drawn, OF_INT64, 1, count);
    }
}

static int64_t randint_scratch(int threads, const of_tensor *out, int64_t low, int64_t span,
                               bool is_wide, int64_t seed) {
    (void)threads, (void)out, (void)low, (void)span, (void)is_wide, (void)seed;
    return 0;
}

static void randint_run(const of_context *context, const of_tensor *out, int64_t low, int64_t span,
                        bool is_wide, int64_t seed) {
    const randint_job job = {out, low, span, seed, is_wide};
    of_share(context, of_ceil_div(of_numel(out), PIECE), 32 * PIECE, randint_pieces, &job);
}

#endif
