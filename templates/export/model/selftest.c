/* Runs the model on its example inputs, and compares what each step writes with what it wrote when
 * it was exported. It fails if a result differs, and names the first step that did. */
#include "selftest.h"

#include <math.h>
#include <stdio.h>

#if PAINTED_BYTES
#include "stack.h"
#endif

static const check *next = checks, *first_wrong;
static double first_distance;
static long turns, wrong_results;

/* How far the tensor is from the one that was expected. The twin of `sketch` in rehearsal.py. */
static double distance(const of_tensor *t, const check *c) {
    double sums[BUCKETS] = {0}, squares = 0;
    int64_t at[OF_MAX_RANK] = {0}, offset = 0;
    long unusual = 0;
    for (int64_t i = 0, count = of_numel(t); i < count; i++) {
        double x;
        of_convert(&x, OF_FLOAT64, 1, of_address(t, offset), t->dtype, 1, 1);
        uint32_t hash = (uint32_t)i * 0x9E3779B1u;
        hash = (hash ^ hash >> 15) * 0x85EBCA6Bu;
        hash ^= hash >> 13;
        if (fabs(x) < 1e30) sums[hash % BUCKETS] += hash & BUCKETS ? -x : x;
        else unusual++;
        for (int64_t d = t->rank - 1; d >= 0; offset -= at[d] * t->strides[d], at[d--] = 0) {
            offset += t->strides[d];
            if (++at[d] < t->shape[d]) break;
        }
    }
    for (int i = 0; i < BUCKETS; i++) squares += (sums[i] - c->sums[i]) * (sums[i] - c->sums[i]);
    return unusual == c->unusual ? sqrt(squares) : (double)INFINITY;
}

static const of_tensor *tensor_of(const check *c, const of_value *args, const of_tensor *results) {
    if (c->argument < 0) return &results[c->entry];
    return c->entry < 0 ? args[c->argument].as.tensor
                        : &args[c->argument].as.tensors.items[c->entry];
}

static void observe(int step, const of_value *args, const of_tensor *results) {
    for (; next->turn == turns; next++) {
        const double off = /* another step runs if a branch has gone the other way */
            step == next->step ? distance(tensor_of(next, args, results), next) : (double)INFINITY;
        if (off <= next->allowed) continue;
        wrong_results += next->is_result;
        if (!first_wrong) first_wrong = next, first_distance = off;
    }
    turns++;
}

/* Small C libraries print no floats. */
static long in_millionths(double part, double whole) {
    return part < 1000 * whole ? (long)(1e6 * part / whole) : 1000000000;
}

int main(void) {
    of_arena *arena = of_arena_at(ready_example());
    if (arena) arena->observer = observe;
    const int status = run_example();
    const bool went_as_far = is_cut_short ? turns >= expected_turns : turns == expected_turns;
    const bool passed = status == expected_status && went_as_far && !wrong_results;
    printf("%s %s: %ld steps ran\n", passed ? "ok" : "FAIL", MODEL_NAME, turns);
    if (status != expected_status)
        printf("  the status is %d, expected %d. %s\n", status, expected_status,
               model_message(arena));
    else if (!went_as_far) printf("  expected %ld steps\n", expected_turns);
    if (is_cut_short) printf("  only the first %ld were checked\n", expected_turns);
    if (first_wrong)
        printf("  the first step that differs is %d, %s: by %ld millionths of its norm, "
               "where rounding explains %ld\n",
               first_wrong->step, step_names[first_wrong->step],
               in_millionths(first_distance, first_wrong->norm),
               in_millionths(first_wrong->allowed, first_wrong->norm));
#if PAINTED_BYTES
    ready_example();
    stack_probe(1);
    run_example();
    const unsigned long used = (unsigned long)stack_probe(0);
    printf("  a run took %s%lu bytes of stack\n", used < PAINTED_BYTES ? "" : "at least ", used);
#endif
    return !passed;
}
