#include "blocks.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "opforge.h"

enum { MOST_BLOCKS = 32, HEADER = OF_SCRATCH_ALIGNMENT, PAGE = 4096, HUGE_PAGE = 2 << 20 };
#define MOST_BYTES ((size_t)256 << 20)

/* Each block starts with its size. The most recently freed is last. */
static size_t *kept[MOST_BLOCKS];
static int kept_count;
static size_t kept_bytes;

/* Large data starts on a page. Other allocators put theirs a little after one, and a loop whose
 * stores are just ahead of its loads, modulo the page size, can take three times as long. */
static size_t lead_of(size_t bytes) { return bytes >= 4 * PAGE ? PAGE : HEADER; }

static void release(size_t *block) { free((char *)block + HEADER - lead_of(*block)); }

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
    void *start;
    const size_t lead = lead_of(bytes);
    const bool is_huge = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(&start, is_huge ? HUGE_PAGE : lead, lead + bytes)) return NULL;
#ifdef MADV_HUGEPAGE
    if (is_huge) madvise(start, lead + bytes, MADV_HUGEPAGE);
#endif
    char *data = (char *)start + lead;
    *(size_t *)(data - HEADER) = bytes;
    return data;
}

void of_block_give(void *data) {
    size_t *block = (size_t *)((char *)data - HEADER);
    if (OF_IS_SANITIZED || *block > MOST_BYTES) {
        release(block);
        return;
    }
    while (kept_count == MOST_BLOCKS || kept_bytes + *block > MOST_BYTES) release(remove_kept(0));
    kept[kept_count++] = block;
    kept_bytes += *block;
}
