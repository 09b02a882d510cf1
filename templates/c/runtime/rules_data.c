#include "rules.h"

#include "span.h"

static bool readable(of_call *call, const of_tensor *t) {
    if (OF_IS_IN(OF_SET_FLOATS | OF_SET_FLOAT8 | OF_SET_COMPLEX, t->dtype) ||
        (!t->data && of_numel(t)))
        of_refuse(call, "rules read only the data of integer arguments, not of %t", t);
    return of_ok(call);
}

#define READ_INTEGER(each, Type, Unsigned) \
    if (t->dtype == each) return ((const Type *)t->data)[offset];

static inline int64_t element(const of_tensor *t, int64_t index) {
    int64_t offset = 0;
    for (int64_t d = t->rank - 1; d > 0; index /= t->shape[d--])
        offset += index % t->shape[d] * t->strides[d];
    if (t->rank) offset += index * t->strides[0];
    if (t->dtype == OF_INT64) return ((const int64_t *)t->data)[offset]; /* the usual one */
    OF_EACH_INTEGER(READ_INTEGER)
    return ((const uint8_t *)t->data)[offset] != 0;
}

int64_t of_any_item(of_call *call, const of_tensor *t, int64_t index) {
    if (!readable(call, t)) return 0;
    index = of_position(call, index, of_numel(t));
    return of_ok(call) ? element(t, index) : 0;
}

enum { GROUP = 64, AHEAD = 512, MOST_PARTS = 16, BYTES_PER_PART = 1 << 17 };

#if defined(__GNUC__) && !defined(__clang__)
#define UNROLLED _Pragma("GCC unroll 4")
#else
#define UNROLLED
#endif

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) ((void)(address))
#endif

/* How many leading elements are surely in range. A fixed count and no early exit let the compiler
 * use vectors. `span` is below half of the type's range, so one sign bit or the other tells. */
#define DEFINE_SCAN(name, Unsigned)                                                               \
    static int64_t name(const Unsigned *values, int64_t count, Unsigned low, Unsigned span) {     \
        int64_t done = 0;                                                                         \
        for (; done + GROUP <= count; done += GROUP) {                                            \
            for (int64_t i = 0; done + AHEAD + GROUP <= count && i < GROUP; i += 64 / sizeof low) \
                PREFETCH(values + done + AHEAD + i);                                              \
            Unsigned signs = 0;                                                                   \
            UNROLLED for (int i = 0; i < GROUP; i++) {                                            \
                const Unsigned above = values[done + i] - low;                                    \
                signs |= above | (span - above);                                                  \
            }                                                                                     \
            if (signs >> (8 * sizeof signs - 1)) break;                                           \
        }                                                                                         \
        return done;                                                                              \
    }
DEFINE_SCAN(scan_32, uint32_t)
DEFINE_SCAN(scan_64, uint64_t)

typedef struct {
    const of_tensor *t;
    int64_t start, count, part, low;
    uint64_t span;
    int64_t passed[MOST_PARTS];
} scanning;

static void scan_part(void *closure, int64_t part, int worker) {
    (void)worker;
    scanning *s = closure;
    const void *values = of_address(s->t, s->start + part * s->part);
    const int64_t count = of_min(s->part, s->count - part * s->part);
    s->passed[part] = s->t->dtype == OF_INT32
                          ? scan_32(values, count, (uint32_t)s->low, (uint32_t)s->span)
                          : scan_64(values, count, (uint64_t)s->low, s->span);
}

static int64_t quickly_passed(const of_context *context, const of_tensor *t, int64_t start,
                              int64_t count, int64_t low, int64_t high) {
    const bool narrow = t->dtype == OF_INT32;
    if (narrow) low = of_max(low, INT32_MIN), high = of_min(high, INT32_MAX);
    if (count < GROUP || low > high || !(narrow || t->dtype == OF_INT64)) return 0;
    const bool in_order = of_is_row_major(t);
    if (!in_order && !(count == of_numel(t) && of_fills_its_span(t))) return 0;
    /* A wider range is cut to the numbers that are not negative, which are the usual ones. */
    if ((uint64_t)high - (uint64_t)low > (uint64_t)(narrow ? INT32_MAX : INT64_MAX)) low = 0;
    const int64_t worthwhile = count / (BYTES_PER_PART / of_item_size(t->dtype));
    const int64_t parts = of_max(of_min(of_min(context->threads, MOST_PARTS), worthwhile), 1);
    scanning s = {.t = t, .start = start, .count = count, .low = low};
    s.span = (uint64_t)high - (uint64_t)low;
    s.part = of_ceil_div(count, parts * GROUP) * GROUP;
    of_parallel(context, scan_part, &s, parts);
    int64_t passed = 0;
    for (int64_t part = 0; part < parts && passed == part * s.part; part++)
        passed += s.passed[part];
    if (in_order) return passed;
    /* Places in memory are not positions, so all pass or none does. */
    s.start = count - GROUP, s.count = GROUP;
    scan_part(&s, 0, 0);
    return passed >= s.start && s.passed[0] ? count : 0;
}

/* The first stray element has position 0 along each dim that only repeats. */
static int64_t first_outside_unrepeated(of_call *call, const of_tensor *t, int64_t low,
                                        int64_t high) {
    of_tensor once = *t;
    for (int64_t d = 0; d < t->rank; d++)
        if (t->strides[d] == 0) once.shape[d] = 1;
    int64_t rest = of_first_outside(call, &once, 0, of_numel(&once), low, high), index = 0;
    if (rest < 0) return -1;
    for (int64_t d = t->rank - 1, step = 1; d >= 0; rest /= once.shape[d], step *= t->shape[d--])
        index += rest % once.shape[d] * step;
    return index;
}

static bool repeats(const of_tensor *t) {
    for (int64_t d = 0; d < t->rank; d++)
        if (t->strides[d] == 0 && t->shape[d] > 1) return true;
    return false;
}

int64_t of_first_outside(of_call *call, const of_tensor *t, int64_t start, int64_t stop,
                         int64_t low, int64_t high) {
    if (start >= stop || !readable(call, t)) return -1;
    if (repeats(t) && (t->rank == 1 || stop - start == of_numel(t)))
        return first_outside_unrepeated(call, t, low, high);
    /* Only a running call is sure to have been given threads. */
    const of_context *context = call->running ? &call->context : &(of_context){.threads = 1};
    for (int64_t i = quickly_passed(context, t, start, stop - start, low, high); i < stop - start;
         i++) {
        int64_t value = element(t, start + i);
        if (value < low || value > high) return i;
    }
    return -1;
}

int64_t of_first_taken_outside(of_call *call, const of_tensor *table, int64_t table_start,
                               int64_t table_stop, const of_tensor *indices, int64_t start,
                               int64_t stop, int64_t low, int64_t high) {
    int64_t length = table_stop - table_start;
    int64_t stray = of_first_outside(call, indices, start, stop, -length, length - 1);
    if (stray >= 0) of_position(call, element(indices, start + stray), length);
    if (start >= stop || !readable(call, table)) return -1;
    /* Reading a short table in order is quicker than picking from it. */
    if (length / 4 <= stop - start &&
        of_first_outside(call, table, table_start, table_stop, low, high) < 0)
        return -1;
    for (int64_t i = 0; i < stop - start; i++) {
        int64_t index = element(indices, start + i);
        int64_t value = element(table, table_start + index + (index < 0 ? length : 0));
        if (value < low || value > high) return i;
    }
    return -1;
}

/* With no heap, each pass marks the values of one window in a bitmap, and finds the next window. */
bool of_all_distinct(of_call *call, const of_tensor *t) {
    enum { WINDOW = 1 << 16 };
    const int64_t count = of_numel(t);
    if (count == 0 || !readable(call, t)) return true;
    if (repeats(t)) return false;
    for (int64_t low = INT64_MIN, left = count; left > 0;) {
        uint8_t seen[WINDOW / 8] = {0};
        int64_t next = INT64_MAX;
        for (int64_t i = 0; i < count; i++) {
            const int64_t value = element(t, i);
            const uint64_t place = (uint64_t)value - (uint64_t)low;
            if (value < low) continue;
            if (place >= WINDOW) {
                next = of_min(next, value);
                continue;
            }
            if (seen[place / 8] >> place % 8 & 1) return false;
            seen[place / 8] |= (uint8_t)(1u << place % 8);
            left--;
        }
        low = next;
    }
    return true;
}

typedef struct {
    uint64_t start, end;
} span;

static bool read_span(const of_tensor *starts, const of_tensor *counts, int64_t i, span *s) {
    int64_t start = element(starts, i), count = element(counts, i);
    *s = (span){(uint64_t)start, (uint64_t)start + (uint64_t)count};
    return start >= 0 && count > 0;
}

/* How many of the sorted spans start at or before `position`. */
static int64_t rank_of(const span *sorted, int64_t count, uint64_t position) {
    int64_t low = 0;
    while (low < count) {
        int64_t middle = (low + count) / 2;
        if (sorted[middle].start <= position) low = middle + 1;
        else count = middle;
    }
    return low;
}

/* Spans are usually in order, which one pass shows. If not, there is no heap to sort them in, so
 * one block at a time is sorted on the stack, and every span is looked up in it. */
int64_t of_first_shared(of_call *call, const of_tensor *starts, const of_tensor *counts) {
    enum { BLOCK = 1024 };
    const int64_t total = of_min(of_numel(starts), of_numel(counts));
    if (!readable(call, starts) || !readable(call, counts)) return -1;
    span s, sorted[BLOCK];
    uint64_t reach = 0, lowest = UINT64_MAX;
    bool in_order = true;
    for (int64_t i = 0; in_order && i < total; i++)
        if (read_span(starts, counts, i, &s)) in_order = s.start >= reach, reach = s.end;
    for (int64_t first = 0; !in_order && first < total; first += BLOCK) {
        const int64_t stop = of_min(first + BLOCK, total);
        int64_t count = 0;
        for (int64_t i = first; i < stop; i++) {
            if (!read_span(starts, counts, i, &s)) continue;
            int64_t at = rank_of(sorted, count, s.start);
            memmove(&sorted[at + 1], &sorted[at], (size_t)(count++ - at) * sizeof s);
            sorted[at] = s;
        }
        /* From here on, each end is the furthest of those so far. */
        for (int64_t k = 1; k < count; k++) {
            if (sorted[k].start < sorted[k - 1].end && sorted[k].start < lowest)
                lowest = sorted[k].start;
            if (sorted[k].end < sorted[k - 1].end) sorted[k].end = sorted[k - 1].end;
        }
        for (int64_t i = 0; i < total; i++) {
            if ((first <= i && i < stop) || !read_span(starts, counts, i, &s)) continue;
            int64_t before = rank_of(sorted, count, s.start);
            if (before && s.start < sorted[before - 1].end && s.start < lowest) lowest = s.start;
        }
    }
    return lowest == UINT64_MAX ? -1 : (int64_t)lowest;
}
