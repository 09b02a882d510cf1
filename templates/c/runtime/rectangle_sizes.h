/* The shuffles for each size of element. Part of rectangle.c. */

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define PASTED(name, bytes) name##_##bytes
#define WITH_SIZE(name, bytes) PASTED(name, bytes)
#define SIZED(name) WITH_SIZE(name, ITEM_BYTES)

enum { GROUP_BYTES = 32 };

typedef struct {
    void (*transpose)(char *, int64_t, const char *, int64_t, int64_t, int64_t);
    bool (*transpose_thin)(char *, int64_t, const char *, int64_t, int64_t, int64_t);
    void (*reverse)(char *, int64_t, const char *, int64_t, int64_t, int64_t);
    void (*copy_thin)(char *, int64_t, const char *, int64_t, int64_t, int64_t, int64_t);
} shuffles;

/* Lists of lanes, for `__builtin_shufflevector`. */
#define EACH_OF_2(f, i) f(i), f(i + 1)
#define EACH_OF_4(f, i) EACH_OF_2(f, i), EACH_OF_2(f, i + 2)
#define EACH_OF_8(f, i) EACH_OF_4(f, i), EACH_OF_4(f, i + 4)
#define EACH_OF_16(f, i) EACH_OF_8(f, i), EACH_OF_8(f, i + 8)
#define EACH_OF_TWO_PIECES(f, i) EACH_OF_PIECE(f, i), EACH_OF_PIECE(f, i + SIDE)

typedef long long piece __attribute__((vector_size(16), aligned(1), may_alias));
#define load_piece(from, apart) (*(const piece *)(from))

#if defined(__AVX512BW__)
#define WIDE_BYTES 64
#define EACH_OF_WIDE(f, i) EACH_OF_TWO_PIECES(f, i), EACH_OF_TWO_PIECES(f, i + 2 * SIDE)
#define LOAD_PIECES                                       \
    "vmovdqu %1, %x0\n\tvinserti128 $1, %2, %t0, %t0\n\t" \
    "vinserti32x4 $2, %3, %0, %0\n\tvinserti32x4 $3, %4, %0, %0"
#elif defined(__AVX2__)
#define WIDE_BYTES 32
#define EACH_OF_WIDE EACH_OF_TWO_PIECES
#define LOAD_PIECES "vmovdqu %1, %x0\n\tvinserti128 $1, %2, %0, %0"
#else
#define WIDE_BYTES 16
#define EACH_OF_WIDE EACH_OF_PIECE
#endif

typedef long long pieces __attribute__((vector_size(WIDE_BYTES)));

/* Runs of 16 bytes that lie so many bytes apart. gcc would join them by shuffles, not by loads. */
ALWAYS_INLINE pieces load_pieces(const char *from, int64_t apart) {
#ifdef LOAD_PIECES
#define PIECE(i) "m"(*(const piece *)(from + (i) % (WIDE_BYTES / 16) * apart))
    pieces loaded;
    __asm__(LOAD_PIECES : "=x"(loaded) : PIECE(0), PIECE(1), PIECE(2), PIECE(3));
    return loaded;
#else
    return (void)apart, load_piece(from, apart);
#endif
}

#define ITEM uint8_t
#define ITEM_BYTES 1
#define EACH_OF_PIECE EACH_OF_16
#include "rectangle_shuffles.h"
#define ITEM uint16_t
#define ITEM_BYTES 2
#define EACH_OF_PIECE EACH_OF_8
#include "rectangle_shuffles.h"
#define ITEM uint32_t
#define ITEM_BYTES 4
#define EACH_OF_PIECE EACH_OF_4
#include "rectangle_shuffles.h"
#define ITEM uint64_t
#define ITEM_BYTES 8
#define EACH_OF_PIECE EACH_OF_2
#include "rectangle_shuffles.h"

static const shuffles *shuffles_of(int64_t size) {
    return size == 1   ? &shuffles_1
           : size == 2 ? &shuffles_2
           : size == 4 ? &shuffles_4
                       : &shuffles_8;
}
