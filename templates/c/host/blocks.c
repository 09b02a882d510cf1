#include "blocks.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "opforge.h"

enum { MOST_BLOCKS = 32, HEADER = OF_SCRATCH_ALIGNMENT, HUGE_PAGE = 2 << 20 };
#define MOST_BYTES ((size_t)256 << 20)

/* Each block starts with its size. The most recently freed is last. */
static size_t *kept[MOST_BLOCKS];
static int kept_count;
static size_t kept_bytes;

static size_t *remove_kept(int i) {
    size_t *block = kept[i];
    memmove(&kept[i], &kept[i + 1], (size_t)(--kept_count - i) * sizeof *kept);
    kept_bytes -= *block;
    return block;
}

void *of_block_take(size_t bytes) {
    for (int i = kept_count - 1; i >= 0; i--)
        if (*kept[i] >= bytes && *kept[i] - bytes <= bytes / 2)
            return (char *)remove_kept(i) + HEADER;
    void *block;
    const bool is_huge = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(&block, is_huge ? HUGE_PAGE : HEADER, HEADER + bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (is_huge) madvise(block, HEADER + bytes, MADV_HUGEPAGE);
#endif
    *(size_t *)block = bytes;
    return (char *)block + HEADER;
}

void of_block_give(void *data) {
    size_t *block = (size_t *)((char *)data - HEADER);
    if (OF_IS_SANITIZED || *block > MOST_BYTES) {
        free(block);
        return;
    }
    while (kept_count == MOST_BLOCKS || kept_bytes + *block > MOST_BYTES) free(remove_kept(0));
    kept[kept_count++] = block;
    kept_bytes += *block;
}
