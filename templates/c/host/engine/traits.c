/* What planning must know of the routines that this compiler makes, before it compiles them. */
#include "gemm_dot.h"
#include "gemm_grid.h"

int64_t of_vector_bytes(void) { return sizeof(of_vec); }

int64_t of_panel_columns(void) { return GEMM_COLUMNS; }

int64_t of_block_depth(int64_t depth) { return gemm_block_depth(depth, GEMM_MAX_DEPTH); }

int64_t of_has_bfloat16(void) { return GEMM_HAS_BFLOAT16; }

int64_t of_has_signed_left(void) { return GEMM_SIGNED_LEFT; }
