/* Aligned memory for large results and for scratch. Freed blocks are kept, up to a bound, because
 * fresh pages cost more than most kernels. Callers hold Python's global lock. */
#ifndef OF_BLOCKS_H
#define OF_BLOCKS_H

#include <stddef.h>

void *of_block_take(size_t bytes); /* NULL when there is no memory */
void of_block_give(void *data);

#endif
