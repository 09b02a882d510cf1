/* Measures the stack that a call takes: paint, call, then see how much paint is gone. */
#ifndef STACK_H
#define STACK_H

#include <stddef.h>
#include <stdint.h>

enum { PAINTED_WORDS = PAINTED_BYTES / 4, PAINT = 0x5a17c3e9 };

/* One function does both, so that its array is in one place. */
static size_t paint_or_measure(int paints) {
    uint32_t room[PAINTED_WORDS];
    volatile uint32_t *volatile words = room;
    size_t untouched = 0;
    if (paints)
        for (size_t i = 0; i < PAINTED_WORDS; i++) words[i] = PAINT;
    else
        while (untouched < PAINTED_WORDS && words[untouched] == PAINT) untouched++;
    return 4 * (PAINTED_WORDS - untouched);
}

/* Through a pointer, it is never inlined. */
static size_t (*const volatile stack_probe)(int paints) = paint_or_measure;

#endif
