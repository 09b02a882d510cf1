/* Copies a run of bytes. */
#ifndef OF_BYTES_H
#define OF_BYTES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__) && !defined(OF_PORTABLE)

/* glibc copies a middling run with `rep movsb`, which AMD's cores run 15 times slower when the
 * target lies a few bytes past the source within a page. Those without AVX-512 also lose a third
 * whenever the two are aligned differently. */
static inline bool of_memcpy_is_slow(const char *to, const char *from, int64_t bytes) {
    const uintptr_t distance = ((uintptr_t)to - (uintptr_t)from) % 4096;
#ifdef __AVX512F__
    if (distance >= 64) return false;
#endif
    return distance % 32 != 0 && bytes >= 2048 && bytes < 1 << 20;
}

static inline void of_copy_bytes(char *to, const char *from, int64_t bytes) {
    typedef char piece __attribute__((vector_size(32), aligned(1), may_alias));
    if (!of_memcpy_is_slow(to, from, bytes)) {
        memcpy(to, from, (size_t)bytes);
        return;
    }
    /* The first and the last piece overlap the others, whose targets are aligned. */
    const int64_t size = sizeof(piece), end = bytes - size;
    *(piece *)to = *(const piece *)from;
#pragma GCC unroll 4
    for (int64_t at = size - (int64_t)((uintptr_t)to % size); at < end; at += size) {
        *(piece *)(to + at) = *(const piece *)(from + at);
        __asm__(""); /* or the compiler would make this a memcpy again */
    }
    *(piece *)(to + end) = *(const piece *)(from + end);
}

#else

static inline void of_copy_bytes(char *to, const char *from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
}

#endif
#endif
