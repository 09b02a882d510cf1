/* Greedy decoding with an exported language model named `lm`: generate_tokens COUNT TOKEN...
 * Each buffer is exactly as large as it must be, so that a sanitizer sees any stray access. */
#include <stdio.h>
#include <stdlib.h>

#include "lm.h"

enum { WORDS = LM_OUT_COUNT / LM_IDS_COUNT };

static int step(void *arena, int64_t start, int64_t count, const int64_t *ids, int64_t *next) {
    int64_t *positions = malloc((size_t)count * sizeof *positions);
    float *logits = malloc((size_t)count * WORDS * sizeof *logits);
    for (int64_t i = 0; i < count; i++) positions[i] = start + i;
    const int status = lm_run(arena, count, ids, positions, logits);
    const float *last = logits + (count - 1) * WORDS;
    *next = 0;
    for (int word = 0; word < WORDS && status == LM_OK; word++)
        if (last[word] > last[*next]) *next = word;
    free(positions), free(logits);
    return status;
}

int main(int argc, char **argv) {
    void *arena = aligned_alloc(64, LM_ARENA_BYTES);
    int64_t count = argc - 2, start = 0, *ids = malloc((size_t)count * sizeof *ids), next;
    for (int i = 0; i < count; i++) ids[i] = atol(argv[i + 2]);
    int status = lm_init(arena);
    for (long left = atol(argv[1]); left-- && status == LM_OK; start += count, count = 1) {
        if ((status = step(arena, start, count, ids, &next)) == LM_OK) printf("%ld ", (long)next);
        ids[0] = next;
    }
    if (status != LM_OK) printf("status %d: %s", status, lm_message(arena));
    free(arena), free(ids);
    return 0;
}
