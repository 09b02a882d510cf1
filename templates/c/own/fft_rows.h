/* FFTs of contiguous rows of any length. Long rows, or too few to fill the lanes, are folded into
 * matrices. A length with a large prime factor becomes a convolution, by Bluestein's algorithm.
 * A real row of even length is a complex one of half that. */
#ifndef OF_FFT_ROWS_H
#define OF_FFT_ROWS_H

#include "fft_lanes.h"

enum { FFT_LONGEST_LINE = 2048, FFT_SHORTEST_FOLDED = 64 };

typedef struct {
    of_real *data;
    int64_t pitch; /* in reals */
} fft_matrix;

typedef struct {
    fft_matrix to, from; /* which may be the same if both are complex */
    int64_t rows, n;
    bool is_inverse;
    double scale;
} fft_rows;

static fft_matrix fft_take_rows(fft_work *work, int64_t rows, int64_t n) {
    return (fft_matrix){fft_take(work, rows * n, sizeof(fft_number)), 2 * n};
}

static void fft_smooth_rows(fft_work *work, fft_rows r) {
    fft_batch batch = {.is_inverse = r.is_inverse, .scale = (of_real)r.scale};
    if (r.n <= FFT_LONGEST_LINE && (2 * r.rows >= OF_LANES || r.n < FFT_SHORTEST_FOLDED)) {
        batch.to = (fft_lines){r.to.data, 0, r.to.pitch, 2};
        batch.from = (fft_lines){r.from.data, 0, r.from.pitch, 2};
        batch.groups = 1, batch.lines = r.rows, batch.n = r.n;
        fft_transform(work, batch);
        return;
    }
    int64_t height = (int64_t)sqrt((double)r.n);
    while (r.n % height) height--;
    const int64_t mark = work->used, width = r.n / height;
    const fft_roots twist = fft_roots_of(work, r.n);
    const fft_matrix turned = fft_take_rows(work, r.rows, r.n);
    fft_batch first = batch;
    first.to = (fft_lines){turned.data, turned.pitch, 2 * height, 2};
    first.from = (fft_lines){r.from.data, r.from.pitch, 2, 2 * width};
    first.groups = r.rows, first.lines = width, first.n = height;
    first.scale = 1, first.twist = &twist;
    fft_transform(work, first);
    batch.to = (fft_lines){r.to.data, r.to.pitch, 2, 2 * height};
    batch.from = (fft_lines){turned.data, turned.pitch, 2, 2 * height};
    batch.groups = r.rows, batch.lines = height, batch.n = width;
    fft_transform(work, batch);
    work->used = mark;
}

/* A pass over the first `n` numbers of each row, with a table of as many. */
typedef struct {
    fft_rows rows;
    const of_real *table;
} fft_sweep;

static void fft_multiply_rows(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const fft_sweep *sweep = closure;
    const fft_rows r = sweep->rows;
    for (int64_t row = first; row < end; row++)
        for (int64_t k = 0; k < r.n; k += OF_LANES) {
            const int64_t count = of_min(OF_LANES, r.n - k);
            const fft_vec x = fft_load(r.from.data + row * r.from.pitch + 2 * k, count);
            fft_store(r.to.data + row * r.to.pitch + 2 * k,
                      fft_mul(x, fft_load(sweep->table + 2 * k, count)), count);
        }
}

static void fft_multiply(const fft_work *work, fft_matrix to, fft_matrix from, int64_t rows,
                         int64_t n, const of_real *table) {
    const fft_sweep sweep = {{to, from, rows, n, false, 1}, table};
    if (work->runs) of_share(work->context, rows, 4 * (double)n, fft_multiply_rows, &sweep);
}

static void fft_chirp_rows(fft_work *work, fft_rows r) {
    int64_t m = INT64_MAX; /* a power of two times 1, 3, 5, 9 or 15 */
    for (int odd = 1; odd < 16; odd += 2) {
        int64_t length = odd;
        while (length < 2 * r.n - 1) length *= 2;
        if (45 % odd == 0) m = of_min(m, length);
    }
    const int64_t mark = work->used;
    const fft_roots roots = fft_roots_of(work, 2 * r.n);
    const fft_matrix chirp = fft_take_rows(work, 1, r.n);
    const fft_matrix padded = fft_take_rows(work, r.rows + 1, m);
    of_real *filter = work->runs ? padded.data + r.rows * padded.pitch : NULL;
    if (work->runs) memset(padded.data, 0, (size_t)((r.rows + 1) * m) * sizeof(fft_number));
    for (int64_t k = 0, square = 0; work->runs && k < r.n; k++) {
        const fft_number root = fft_root(&roots, square);
        const of_real im = r.is_inverse ? -root.im : root.im;
        const int64_t mirrored = k ? m - k : 0;
        chirp.data[2 * k] = filter[2 * k] = filter[2 * mirrored] = root.re;
        chirp.data[2 * k + 1] = im, filter[2 * k + 1] = filter[2 * mirrored + 1] = -im;
        square += 2 * k + 1;
        square -= square < 2 * r.n ? 0 : 2 * r.n;
    }
    fft_multiply(work, padded, r.from, r.rows, r.n, chirp.data);
    fft_smooth_rows(work, (fft_rows){padded, padded, r.rows + 1, m, false, 1});
    fft_multiply(work, padded, padded, r.rows, m, filter);
    fft_smooth_rows(work, (fft_rows){padded, padded, r.rows, m, true, r.scale / (double)m});
    fft_multiply(work, r.to, padded, r.rows, r.n, chirp.data);
    work->used = mark;
}

static void fft_complex_rows(fft_work *work, fft_rows r) {
    if (fft_is_smooth(r.n)) fft_smooth_rows(work, r);
    else fft_chirp_rows(work, r);
}

OF_INLINE fft_vec fft_mirrored(fft_vec v) {
    of_real re[OF_LANES], im[OF_LANES], parts[2][OF_LANES];
    v_store(re, v.re), v_store(im, -v.im);
    for (int i = 0; i < OF_LANES; i++)
        parts[0][i] = re[OF_LANES - 1 - i], parts[1][i] = im[OF_LANES - 1 - i];
    return (fft_vec){v_load(parts[0]), v_load(parts[1])};
}

/* Between the transform of n pairs of reals and twice the spectrum of those 2n reals. Frequency k
 * goes with n - k, and the table has the factors of their differences. */
static void fft_untangle_rows(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const fft_sweep *sweep = closure;
    const fft_rows r = sweep->rows;
    for (int64_t row = first; row < end; row++) {
        const of_real *from = r.from.data + row * r.from.pitch;
        of_real *to = r.to.data + row * r.to.pitch;
        const of_real a = from[0], b = from[r.is_inverse ? 2 * r.n : 1];
        if (r.is_inverse) to[0] = a + b, to[1] = a - b;
        else to[0] = 2 * (a + b), to[2 * r.n] = 2 * (a - b), to[1] = to[2 * r.n + 1] = 0;
        int64_t k = 1;
        for (; 2 * (k + OF_LANES - 1) <= r.n; k += OF_LANES) {
            const int64_t back = 2 * (r.n - k - (OF_LANES - 1));
            const fft_vec x = fft_load(from + 2 * k, OF_LANES);
            const fft_vec y = fft_mirrored(fft_load(from + back, OF_LANES));
            const fft_vec odd = fft_mul(fft_sub(x, y), fft_load(sweep->table + 2 * k, OF_LANES));
            fft_store(to + 2 * k, fft_add(fft_add(x, y), odd), OF_LANES);
            fft_store(to + back, fft_mirrored(fft_sub(fft_add(x, y), odd)), OF_LANES);
        }
        for (; 2 * k <= r.n; k++) {
            const of_real *x = from + 2 * k, *y = from + 2 * (r.n - k), *t = sweep->table + 2 * k;
            const fft_number sum = {x[0] + y[0], x[1] - y[1]}, gap = {x[0] - y[0], x[1] + y[1]};
            const fft_number odd = {gap.re * t[0] - gap.im * t[1], gap.re * t[1] + gap.im * t[0]};
            to[2 * k] = sum.re + odd.re, to[2 * k + 1] = sum.im + odd.im;
            to[2 * (r.n - k)] = sum.re - odd.re, to[2 * (r.n - k) + 1] = odd.im - sum.im;
        }
    }
}

static void fft_untangle(fft_work *work, fft_rows r) {
    const int64_t mark = work->used;
    const fft_roots roots = fft_roots_of(work, 2 * r.n);
    of_real *table = fft_take_rows(work, 1, r.n / 2 + 1).data;
    work->used = mark;
    if (!work->runs) return;
    for (int64_t k = 0; 2 * k <= r.n; k++) {
        const fft_number root = fft_root(&roots, k);
        table[2 * k] = root.im, table[2 * k + 1] = r.is_inverse ? root.re : -root.re;
    }
    const fft_sweep sweep = {r, table};
    of_share(work->context, r.rows, 4 * (double)r.n, fft_untangle_rows, &sweep);
}

/* From n reals to the first n / 2 + 1 frequencies, or if it is inverse, back. */
static void fft_real_rows(fft_work *work, fft_rows r) {
    if (r.n % 2 == 0) {
        const fft_rows outside = {r.to, r.from, r.rows, r.n / 2, r.is_inverse, r.scale / 2};
        const fft_rows in_place = {r.to, r.to, r.rows, r.n / 2, r.is_inverse, r.scale};
        if (r.is_inverse) fft_untangle(work, outside);
        fft_complex_rows(work, r.is_inverse ? in_place : outside);
        if (!r.is_inverse) fft_untangle(work, in_place);
        return;
    }
    const int64_t mark = work->used;
    const fft_matrix whole = fft_take_rows(work, r.rows, r.n);
    for (int64_t row = 0; work->runs && row < r.rows; row++) {
        const of_real *from = r.from.data + row * r.from.pitch;
        of_real *to = whole.data + row * whole.pitch;
        memset(to, 0, (size_t)r.n * sizeof(fft_number));
        to[0] = from[0];
        if (r.is_inverse) /* each frequency stands for its conjugate too */
            for (int64_t i = 2; i <= r.n; i++) to[i] = 2 * from[i];
        else
            for (int64_t k = 1; k < r.n; k++) to[2 * k] = from[k];
    }
    fft_complex_rows(work, (fft_rows){whole, whole, r.rows, r.n, r.is_inverse, r.scale});
    for (int64_t row = 0; work->runs && row < r.rows; row++) {
        const of_real *from = whole.data + row * whole.pitch;
        of_real *to = r.to.data + row * r.to.pitch;
        if (r.is_inverse)
            for (int64_t k = 0; k < r.n; k++) to[k] = from[2 * k];
        else memcpy(to, from, (size_t)(r.n + 1) * sizeof *to), to[1] = 0;
    }
    work->used = mark;
}

#endif
