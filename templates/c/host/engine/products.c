/* The products whose weights are prepared when a program is loaded. */
#include "product.h"
#if ROWS_INPUT == OF_FLOAT32
#include "packed_winograd.h"
#endif
