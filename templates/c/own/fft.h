/* The discrete Fourier transform over dims, one dim at a time. A tensor's last dim holds a real
 * number, or the two parts of a complex one. A real side is transformed along the last of `dims`.
 */
#ifndef OF_FFT_H
#define OF_FFT_H

#include "copy.h"
#include "fft_rows.h"
#include "rules.h"

static bool fft_is_real(const of_tensor *t) { return t->shape[t->rank - 1] == 1; }

static of_tensor fft_take_like(fft_work *work, const of_tensor *t) {
    return of_dense(fft_take(work, of_numel(t), sizeof(of_real)), OF_COMPUTE, (int)t->rank,
                    t->shape);
}

/* With `dim` just before the parts. */
static of_tensor fft_as_rows(const of_tensor *t, int64_t dim) {
    of_tensor rows = *t;
    for (int64_t d = dim; d < t->rank - 1; d++) {
        const int64_t taken = d < t->rank - 2 ? d + 1 : dim;
        rows.shape[d] = t->shape[taken], rows.strides[d] = t->strides[taken];
    }
    return rows;
}

static fft_matrix fft_matrix_of(const of_tensor *t) {
    return (fft_matrix){t->data, t->shape[t->rank - 2] * t->shape[t->rank - 1]};
}

/* `out` is row-major, and may be `source`. */
static void fft_along(fft_work *work, const of_tensor *out, const of_tensor *source, int64_t dim,
                      bool is_inverse, int64_t normalization) {
    const bool is_complex = !fft_is_real(out) && !fft_is_real(source);
    const int64_t n = (fft_is_real(out) ? out : source)->shape[dim], mark = work->used;
    const double scale = normalization ? 1 / (normalization == 1 ? sqrt((double)n) : (double)n) : 1;
    const int64_t step = out->strides[dim], columns = step / 2;
    if (is_complex && n > 1 && columns > OF_LANES / 4 + 1 && n <= FFT_LONGEST_LINE &&
        fft_is_smooth(n)) {
        const bool is_plain = source->dtype == OF_COMPUTE && of_is_row_major(source);
        if (!is_plain && work->runs) of_copy(work->context, out, source);
        const fft_lines to = {out->data, n * step, 2, step};
        const fft_lines from = {is_plain ? source->data : out->data, n * step, 2, step};
        fft_transform(work, (fft_batch){to, from, of_numel(out) / to.group, columns, n, is_inverse,
                                        (of_real)scale, NULL, NULL, NULL, NULL});
        return;
    }
    const of_tensor given = fft_as_rows(source, dim), wanted = fft_as_rows(out, dim);
    const bool is_given = given.dtype == OF_COMPUTE && of_is_row_major(&given);
    const bool is_wanted = of_is_row_major(&wanted);
    const of_tensor from = is_given ? given : fft_take_like(work, &given);
    const of_tensor to = is_wanted ? wanted : fft_take_like(work, &wanted);
    if (!is_given && work->runs) of_copy(work->context, &from, &given);
    fft_rows r = {fft_matrix_of(&to), fft_matrix_of(&from), 0, n, is_inverse, scale};
    r.rows = of_numel(out) / r.to.pitch;
    if (is_complex) fft_complex_rows(work, r);
    else fft_real_rows(work, r);
    for (int64_t row = 0; work->runs && fft_is_real(source) && row < r.rows; row++) {
        of_real *x = r.to.data + row * r.to.pitch;
        for (int64_t k = n / 2 + 1; k < out->shape[dim]; k++)
            x[2 * k] = x[2 * (n - k)], x[2 * k + 1] = -x[2 * (n - k) + 1];
    }
    if (!is_wanted && work->runs) of_copy(work->context, &wanted, &to);
    work->used = mark;
}

static void fft_over(fft_work *work, const of_tensor *out, const of_tensor *source, of_ints dims,
                     bool is_inverse, int64_t normalization) {
    const bool ends_real = fft_is_real(out);
    const of_tensor between = ends_real && dims.count > 1 ? fft_take_like(work, source) : *out;
    for (int64_t turn = 0; turn < dims.count; turn++) {
        const bool is_last = turn == dims.count - 1;
        const int64_t dim = dims.items[ends_real ? turn : dims.count - 1 - turn];
        fft_along(work, is_last ? out : &between, turn ? &between : source, dim, is_inverse,
                  normalization);
    }
}

static int64_t fft_scratch(int threads, const of_tensor *out, const of_tensor *source, of_ints dims,
                           bool is_inverse, int64_t normalization) {
    if (of_numel(out) == 0) return 0;
    if (of_numel(out) >> 44) return (int64_t)1 << 56; /* which cannot be had; nothing overflows */
    const of_context context = {threads, NULL, NULL, NULL};
    fft_work work = {&context, false, 0, 0};
    fft_over(&work, out, source, dims, is_inverse, normalization);
    return work.most;
}

static void fft_run(const of_context *context, const of_tensor *out, const of_tensor *source,
                    of_ints dims, bool is_inverse, int64_t normalization) {
    fft_work work = {context, true, 0, 0};
    if (of_numel(out)) fft_over(&work, out, source, dims, is_inverse, normalization);
}

#endif
