/* Aligned memory for large results and for scratch. Freed blocks are kept, up to a bound, because
 * fresh pages cost more than most kernels. Callers hold Python's global lock. */
#ifndef OF_BLOCKS_H
#define OF_BLOCKS_H

#include <stddef.h>

#if defined(OF_SANITIZE) || defined(__SANITIZE_ADDRESS__)
#define OF_IS_SANITIZED 1 /* no block is kept, so that each ends where its user's bytes do */
#else
#define OF_IS_SANITIZED 0
#endif

enum { POOLED_BYTES = 16384 }; /* a smaller result is quicker to get from malloc */

void *of_block_take(size_t bytes); /* NULL when there is no memory */
void of_block_give(void *data);

#endif
