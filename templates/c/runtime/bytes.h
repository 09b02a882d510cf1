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

/* For a short run, calling memcpy costs more than the copying. The last piece overlaps the one
 * before. A loop over runs of one length predicts all of these tests. */
static inline void of_copy_line(char *to, const char *from, int64_t bytes) {
#ifndef OF_PORTABLE
#define OF_BOTH_ENDS(piece) \
    (void)memcpy(to, from, piece), (void)memcpy(to + bytes - piece, from + bytes - piece, piece)
    if (bytes >= 64 && bytes <= 512) {
        for (int64_t at = 0; at < bytes - 64; at += 64) memcpy(to + at, from + at, 64);
        memcpy(to + bytes - 64, from + bytes - 64, 64);
    } else if (bytes > 512 || bytes < 2) of_copy_bytes(to, from, bytes);
    else if (bytes >= 32) OF_BOTH_ENDS(32);
    else if (bytes >= 16) OF_BOTH_ENDS(16);
    else if (bytes >= 8) OF_BOTH_ENDS(8);
    else if (bytes >= 4) OF_BOTH_ENDS(4);
    else OF_BOTH_ENDS(2);
#undef OF_BOTH_ENDS
#else
    of_copy_bytes(to, from, bytes);
#endif
}

#endif
