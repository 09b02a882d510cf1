/* The routines whose weights are prepared when a program is loaded. */
#include "depthwise.h"
#include "product.h"
#include "packed_winograd.h"
