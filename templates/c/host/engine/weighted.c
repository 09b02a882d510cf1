/* The routines whose weights are prepared when a program is loaded. */
#include "depthwise.h"
#if ROWS_INPUT != OF_FLOAT16
#include "product.h"
#endif
#if ROWS_INPUT == OF_FLOAT32
#include "packed_winograd.h"
#endif
