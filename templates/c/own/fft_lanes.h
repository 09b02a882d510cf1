/* Stockham's FFT of lines whose length has only small factors. Each lane of a vector takes a line
 * of its own, so a butterfly needs no shuffle. */
#ifndef OF_FFT_LANES_H
#define OF_FFT_LANES_H

#include "rectangle.h"
#include "shares.h"
#include "vec.h"

enum { FFT_LARGEST_RADIX = 61 };

#ifdef OF_PORTABLE
#define FFT_UNROLLED
#else
#define FFT_UNROLLED _Pragma("GCC unroll 5")
#endif

typedef struct {
    of_real re, im;
} fft_number;

typedef struct {
    of_vec re, im;
} fft_vec;

OF_INLINE fft_vec fft_splat(fft_number a) { return (fft_vec){v_splat(a.re), v_splat(a.im)}; }
OF_INLINE fft_vec fft_add(fft_vec a, fft_vec b) { return (fft_vec){a.re + b.re, a.im + b.im}; }
OF_INLINE fft_vec fft_sub(fft_vec a, fft_vec b) { return (fft_vec){a.re - b.re, a.im - b.im}; }
OF_INLINE fft_vec fft_times_i(fft_vec a) { return (fft_vec){-a.im, a.re}; }
OF_INLINE fft_vec fft_mul(fft_vec a, fft_vec b) {
    return (fft_vec){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
OF_INLINE fft_vec fft_add_scaled(fft_vec a, fft_vec b, of_real factor) {
    return (fft_vec){a.re + b.re * factor, a.im + b.im * factor};
}

/* `count` neighbouring complex numbers, which is at most OF_LANES. Other lanes are zero. */
OF_INLINE fft_vec fft_load(const of_real *from, int64_t count) {
    of_real re[OF_LANES], im[OF_LANES];
    if (count == OF_LANES) {
        for (int i = 0; i < OF_LANES; i++) re[i] = from[2 * i], im[i] = from[2 * i + 1];
        return (fft_vec){v_load(re), v_load(im)};
    }
    v_store(re, v_splat(0)), v_store(im, v_splat(0));
    for (int64_t i = 0; i < count; i++) re[i] = from[2 * i], im[i] = from[2 * i + 1];
    return (fft_vec){v_load(re), v_load(im)};
}

OF_INLINE void fft_store(of_real *to, fft_vec v, int64_t count) {
    of_real re[OF_LANES], im[OF_LANES];
    v_store(re, v.re), v_store(im, v.im);
    if (count == OF_LANES)
        for (int i = 0; i < OF_LANES; i++) to[2 * i] = re[i], to[2 * i + 1] = im[i];
    else
        for (int64_t i = 0; i < count; i++) to[2 * i] = re[i], to[2 * i + 1] = im[i];
}

/* Scratch is taken and given back as on a stack. While a call is planned there is none, and each
 * routine only takes what it would need. */
typedef struct {
    const of_context *context;
    bool runs;
    int64_t used, most;
} fft_work;

static void *fft_take(fft_work *work, int64_t count, size_t size) {
    const int64_t start = work->used;
    work->used += (count * (int64_t)size + 63) / 64 * 64;
    work->most = of_max(work->most, work->used);
    return work->runs ? (char *)work->context->scratch + start : NULL;
}

/* exp(-2 pi i k / n), as a product from two tables of about sqrt(n) entries. */
typedef struct {
    double (*low)[2], (*high)[2];
    int shift;
} fft_roots;

/* The nearest quarter turn is taken out exactly. */
static void fft_find_root(double *root, int64_t k, int64_t n) {
    const int64_t quarters = (4 * k + n / 2) / n;
    const double angle = 1.5707963267948966 * (double)(4 * k - quarters * n) / (double)n;
    const double c = cos(angle), s = sin(angle), turned[] = {c, -s, -c, s};
    root[0] = turned[quarters % 4], root[1] = turned[(quarters + 1) % 4];
}

static fft_roots fft_roots_of(fft_work *work, int64_t n) {
    fft_roots roots = {0};
    while (n >> 2 * roots.shift > 1) roots.shift++;
    const int64_t low = (int64_t)1 << roots.shift, high = of_ceil_div(n, low);
    roots.low = fft_take(work, low, sizeof *roots.low);
    roots.high = fft_take(work, high, sizeof *roots.high);
    for (int64_t k = 0; work->runs && k < low; k++) fft_find_root(roots.low[k], k, n);
    for (int64_t k = 0; work->runs && k < high; k++) fft_find_root(roots.high[k], k * low, n);
    return roots;
}

static inline fft_number fft_root(const fft_roots *roots, int64_t k) {
    const double *a = roots->high[k >> roots->shift];
    const double *b = roots->low[k & (((int64_t)1 << roots->shift) - 1)];
    return (fft_number){(of_real)(a[0] * b[0] - a[1] * b[1]), (of_real)(a[0] * b[1] + a[1] * b[0])};
}

/* The next pass's, or 0 if the length has no small factor. */
static int fft_radix(int64_t n) {
    if (n % 2 == 0) return n % 4 ? 2 : 4;
    for (int radix = 3; radix <= FFT_LARGEST_RADIX; radix += 2)
        if (n % radix == 0) return radix;
    return 0;
}

static bool fft_is_smooth(int64_t n) {
    while (fft_radix(n)) n /= fft_radix(n);
    return n == 1;
}

/* Lines in vectors: element i is at re[2 * i] and im[2 * i]. With the two exchanged, a forward
 * transform is the inverse one. */
typedef struct {
    of_vec *re, *im;
} fft_tile;

OF_INLINE fft_vec fft_get(fft_tile t, int64_t i) { return (fft_vec){t.re[2 * i], t.im[2 * i]}; }
OF_INLINE void fft_set(fft_tile t, int64_t i, fft_vec v) { t.re[2 * i] = v.re, t.im[2 * i] = v.im; }

/* The DFT of `radix` elements. `own` has that length's roots. */
OF_INLINE void fft_butterfly(fft_vec *y, const fft_vec *x, int radix, const fft_number *own) {
    if (radix == 2) {
        y[0] = fft_add(x[0], x[1]), y[1] = fft_sub(x[0], x[1]);
    } else if (radix == 4) {
        const fft_vec a = fft_add(x[0], x[2]), b = fft_add(x[1], x[3]);
        const fft_vec c = fft_sub(x[0], x[2]), d = fft_times_i(fft_sub(x[1], x[3]));
        y[0] = fft_add(a, b), y[1] = fft_sub(c, d), y[2] = fft_sub(a, b), y[3] = fft_add(c, d);
    } else {
        y[0] = x[0];
        FFT_UNROLLED for (int k = 1; 2 * k < radix; k++) {
            fft_vec even = x[0], odd = {v_splat(0), v_splat(0)};
            FFT_UNROLLED for (int j = 1, at = k; 2 * j < radix; j++) {
                even = fft_add_scaled(even, fft_add(x[j], x[radix - j]), own[at].re);
                odd = fft_add_scaled(odd, fft_sub(x[j], x[radix - j]), own[at].im);
                at += at + k < radix ? k : k - radix;
            }
            y[0] = fft_add(y[0], fft_add(x[k], x[radix - k]));
            y[k] = fft_add(even, fft_times_i(odd)), y[radix - k] = fft_sub(even, fft_times_i(odd));
        }
    }
}

/* `done` is the product of the earlier radices. `x` and `y` have room for a butterfly. */
OF_INLINE void fft_pass_with(fft_tile to, fft_tile from, int64_t n, int64_t done, int radix,
                             const fft_number *roots, fft_vec *x, fft_vec *y) {
    const int64_t apart = n / radix;
    fft_number own[FFT_LARGEST_RADIX];
    for (int k = 0; k < radix; k++) own[k] = roots[k * apart];
    for (int64_t p = 0; p < apart; p += done)
        for (int64_t q = 0; q < done; q++) {
            FFT_UNROLLED for (int j = 0; j < radix; j++) x[j] = fft_get(from, p + q + j * apart);
            fft_butterfly(y, x, radix, own);
            fft_set(to, radix * p + q, y[0]);
            FFT_UNROLLED for (int k = 1; k < radix; k++)
                fft_set(to, radix * p + q + k * done, fft_mul(y[k], fft_splat(roots[p * k])));
        }
}

static void fft_pass(fft_tile to, fft_tile from, int64_t n, int64_t done, int radix,
                     const fft_number *roots) {
#define FFT_PASS(radix, room)                                 \
    {                                                         \
        fft_vec x[room], y[room];                             \
        fft_pass_with(to, from, n, done, radix, roots, x, y); \
        return;                                               \
    }
    if (radix == 4) FFT_PASS(4, 4)
    if (radix == 2) FFT_PASS(2, 4)
    if (radix == 3) FFT_PASS(3, 4)
    if (radix == 5) FFT_PASS(5, 5)
    FFT_PASS(radix, FFT_LARGEST_RADIX)
}

/* Complex numbers in memory. Strides count reals, and `line` or `step` is 2. */
typedef struct {
    of_real *data;
    int64_t group, line, step;
} fft_lines;

typedef struct {
    fft_lines to, from; /* which may be the same */
    int64_t groups, lines, n;
    bool is_inverse;
    of_real scale;
    /* If given, result k of line j is multiplied by root j * k of these. */
    const fft_roots *twist;
    /* Set by fft_transform. */
    fft_number *roots;
    fft_vec *lane_twists;
    of_vec *tiles;
} fft_batch;

static void fft_move(const fft_lines *lines, of_real *first, int64_t count, int64_t n, of_vec *tile,
                     bool loads) {
    if (lines->step == 2) {
        const of_rectangle rows = {(char *)first, OF_COMPUTE, 1, lines->line};
        const of_rectangle lanes = {(char *)tile, OF_COMPUTE, OF_LANES, 1};
        if (loads && count < OF_LANES) memset(tile, 0, (size_t)n * sizeof(fft_vec));
        of_copy_rectangle(loads ? lanes : rows, loads ? rows : lanes, count, 2 * n);
        return;
    }
    const fft_tile parts = {tile, tile + 1};
    for (int64_t i = 0; i < n; i++, first += i < n ? lines->step : 0)
        if (loads) fft_set(parts, i, fft_load(first, count));
        else fft_store(first, fft_get(parts, i), count);
}

static void fft_some_tiles(const void *closure, int64_t first, int64_t end, int worker) {
    const fft_batch *b = closure;
    const int64_t n = b->n, across = of_ceil_div(b->lines, OF_LANES);
    for (int64_t unit = first; unit < end; unit++) {
        const int64_t group = unit / across, line = unit % across * OF_LANES;
        const int64_t count = of_min(OF_LANES, b->lines - line);
        of_vec *tile = b->tiles + 4 * n * worker, *spare = tile + 2 * n;
        fft_move(&b->from, b->from.data + group * b->from.group + line * b->from.line, count, n,
                 tile, true);
        fft_tile now = {tile + b->is_inverse, tile + !b->is_inverse};
        fft_tile next = {spare + b->is_inverse, spare + !b->is_inverse};
        for (int64_t done = 1; done < n;) {
            const int radix = fft_radix(n / done);
            const fft_tile made = next;
            fft_pass(made, now, n, done, radix, b->roots);
            next = now, now = made, done *= radix;
        }
        for (int64_t k = 0; b->twist && k < n; k++) {
            const fft_vec root =
                fft_mul(b->lane_twists[k], fft_splat(fft_root(b->twist, k * line)));
            fft_set(now, k, fft_mul(fft_get(now, k), root));
        }
        tile = now.re - b->is_inverse;
        for (int64_t i = 0; b->scale != 1 && i < 2 * n; i++) tile[i] *= b->scale;
        fft_move(&b->to, b->to.data + group * b->to.group + line * b->to.line, count, n, tile,
                 false);
    }
}

static void fft_transform(fft_work *work, fft_batch b) {
    const int64_t mark = work->used, units = b.groups * of_ceil_div(b.lines, OF_LANES);
    of_context few = *work->context; /* only so many have tiles */
    few.threads = (int)of_min(few.threads, units);
    const fft_roots roots = fft_roots_of(work, b.n);
    b.roots = fft_take(work, b.n, sizeof *b.roots);
    b.lane_twists = fft_take(work, b.twist ? b.n : 0, sizeof *b.lane_twists);
    b.tiles = fft_take(work, 4 * b.n * few.threads, sizeof *b.tiles);
    work->used = mark;
    if (!work->runs) return;
    for (int64_t k = 0; k < b.n; k++) b.roots[k] = fft_root(&roots, k);
    for (int64_t k = 0; b.twist && k < b.n; k++) {
        fft_number lanes[OF_LANES];
        for (int i = 0; i < OF_LANES; i++) lanes[i] = fft_root(b.twist, i < b.lines ? k * i : 0);
        b.lane_twists[k] = fft_load(&lanes[0].re, OF_LANES);
    }
    of_share(&few, units, 16.0 * OF_LANES * (double)b.n, fft_some_tiles, &b);
}

#endif
