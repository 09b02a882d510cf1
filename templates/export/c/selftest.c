/* Runs the calls in cases.h, and compares the results with those of the ops' references.
 * With no arguments it tests every op; otherwise those that are named. It uses no heap. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "../include/opforge.h"

typedef struct {
    of_dtype dtype;
    int rank;
    int64_t shape[OF_MAX_RANK];
    const void *values;        /* row-major; NULL when they are not known */
    double relative, absolute; /* how far rounding may take a float */
    int argument, entry;       /* of what is written in place; `entry` is -1 outside a list */
} expected_tensor;

typedef struct {
    const of_value *args;
    of_status status;
    const char *message; /* NULL: any */
    int result_count, written_count;
    const expected_tensor *expected; /* the results, then the arguments that are written */
} test_case;

typedef struct {
    const char *name;
    of_entry_point plan, run;
    const test_case *cases;
    int count;
    const char *gap; /* why its values are not checked, if they are not */
} suite;

#include "cases.h"

/* Results and scratch are full of poison and lie between guards of it, so that an element which
 * is not written shows, and so does a stray write. */
enum { POISON = 0xFF, GUARD = OF_SCRATCH_ALIGNMENT };

#ifndef SELFTEST_BYTES
#define SELFTEST_BYTES (4 << 20)
#endif
static _Alignas(OF_SCRATCH_ALIGNMENT) unsigned char memory[SELFTEST_BYTES];

typedef struct {
    size_t used;
    int count;
    size_t starts[MOST_RESULTS + 1], ends[MOST_RESULTS + 1];
} arena;

static char problem[768];
#define FAIL(...) (snprintf(problem, sizeof problem, __VA_ARGS__), false)

static bool take(arena *a, int64_t bytes, void **block) {
    const size_t start = a->used + GUARD;
    if (bytes + 2 * GUARD + (int64_t)start > (int64_t)sizeof memory)
        return FAIL("it needs more memory than SELFTEST_BYTES");
    const size_t end = start + (size_t)bytes, next = (end + GUARD - 1) / GUARD * GUARD;
    memset(memory + a->used, POISON, next + GUARD - a->used);
    a->starts[a->count] = start, a->ends[a->count++] = end, a->used = next;
    *block = memory + start;
    return true;
}

static bool guards_hold(const arena *a) {
    for (int block = 0; block < a->count; block++)
        for (size_t i = 0; i < GUARD; i++)
            if (memory[a->starts[block] - 1 - i] != POISON || memory[a->ends[block] + i] != POISON)
                return FAIL("memory beside a result or the scratch was written");
    return true;
}

/* Of a float. */
static double value_of(const void *element, of_dtype dtype) {
    if (dtype == OF_FLOAT32) return *(const float *)element;
    if (dtype == OF_FLOAT64) return *(const double *)element;
    /* A float8 is read as the upper half of 16 bits. */
    const bool is_byte = of_is_float8(dtype), has_infinity = dtype != OF_FLOAT8_E4M3FN;
    const int bits = is_byte ? *(const uint8_t *)element << 8 : *(const uint16_t *)element;
    const int width = dtype == OF_BFLOAT16 ? 7 : has_infinity ? 10 : 11;
    const int top = (1 << (15 - width)) - 1, exponent = bits >> width & top;
    const int fraction = bits & ((1 << width) - 1), whole = fraction + ((exponent > 0) << width);
    double size = ldexp(whole, exponent + !exponent - top / 2 - width);
    if (exponent == top && (has_infinity || fraction == 0x700)) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

static bool agree(const void *got, const void *wanted, of_dtype dtype, const expected_tensor *e) {
    if (!memcmp(got, wanted, (size_t)of_item_size(dtype))) return true;
    if (!of_is_float(dtype)) return false;
    const double a = value_of(got, dtype), b = value_of(wanted, dtype);
    if (!isfinite(b)) return isnan(a) && isnan(b);
    return fabs(a - b) <= e->absolute + e->relative * fabs(b);
}

static bool compare(const of_tensor *t, const expected_tensor *e, int number) {
    bool same = t->dtype == e->dtype && t->rank == e->rank;
    for (int d = 0; same && d < e->rank; d++) same = t->shape[d] == e->shape[d];
    if (!same) return FAIL("result %d has the wrong shape or dtype", number);
    const of_dtype part = e->dtype == OF_COMPLEX64    ? OF_FLOAT32
                          : e->dtype == OF_COMPLEX128 ? OF_FLOAT64
                                                      : e->dtype;
    for (int64_t i = 0; e->values && i < of_numel(t); i++) {
        int64_t offset = 0, rest = i;
        for (int d = e->rank - 1; d >= 0; rest /= t->shape[d--])
            offset += rest % t->shape[d] * t->strides[d];
        const char *got = of_address(t, offset);
        const char *wanted = (const char *)e->values + i * of_item_size(e->dtype);
        for (int64_t at = 0; at < of_item_size(e->dtype); at += of_item_size(part))
            if (!agree(got + at, wanted + at, part, e))
                return FAIL("element %ld of result %d is %.17g, expected %.17g", (long)i, number,
                            value_of(got + at, part), value_of(wanted + at, part));
    }
    return true;
}

static bool passes(const suite *s, const test_case *c) {
    static of_tensor results[MOST_RESULTS];
    arena a = {0, 0, {0}, {0}};
    of_call call;
    of_start_call(&call, NULL, 0);
    call.outputs = results, call.output_capacity = MOST_RESULTS;
    of_status status = s->plan(c->args, &call);
    if (status == OF_OK) {
        for (int i = 0; i < call.output_count; i++) {
            of_tensor *t = &results[i];
            if (!take(&a, of_numel(t) * of_item_size(t->dtype), &t->data)) return false;
        }
        if (!take(&a, call.scratch_bytes, &call.context.scratch)) return false;
        status = s->run(c->args, &call);
    }
    if (status != c->status)
        return FAIL("status %d, expected %d. %s", (int)status, (int)c->status, call.message);
    if (c->message && call.message[0] && strcmp(call.message, c->message))
        return FAIL("refused with \"%s\", expected \"%.200s\"", call.message, c->message);
    if (status == OF_OK && call.output_count != c->result_count)
        return FAIL("%d results, expected %d", (int)call.output_count, c->result_count);
    for (int i = 0; i < c->result_count + c->written_count; i++) {
        const expected_tensor *e = &c->expected[i];
        const of_value *written = &c->args[e->argument];
        const of_tensor *t = i < c->result_count ? &results[i]
                             : e->entry < 0      ? written->as.tensor
                                                 : &written->as.tensors.items[e->entry];
        if (!compare(t, e, i)) return false;
    }
    return guards_hold(&a);
}

static bool suite_passes(const suite *s) {
    int failed = 0, refusals = 0;
    for (int i = 0; i < s->count; i++) {
        refusals += s->cases[i].status != OF_OK;
        if (passes(s, &s->cases[i])) continue;
        printf("FAIL %s, case %d: %s\n", s->name, i, problem);
        failed++;
    }
    if (!failed) printf("ok   %s: %d valid, %d refused\n", s->name, s->count - refusals, refusals);
    if (s->gap) printf("     its values were not checked: %s\n", s->gap);
    return !failed;
}

int main(int argc, char **argv) {
    int tested = 0, failed = 0;
    for (size_t i = 0; i < sizeof suites / sizeof *suites; i++) {
        bool is_wanted = argc <= 1;
        for (int word = 1; word < argc; word++) is_wanted |= !strcmp(argv[word], suites[i].name);
        if (is_wanted) tested++, failed += !suite_passes(&suites[i]);
    }
    if (tested < argc - 1) printf("FAIL: an op that was named is not in this export\n");
    printf("%d of %d ops passed\n", tested - failed, tested);
    return failed || tested < argc - 1;
}
