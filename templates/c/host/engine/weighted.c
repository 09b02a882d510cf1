/* The routines whose weights are prepared when a program is loaded. */
#include "depthwise.h"
#include "product.h"
#include "winograd.h"
#include "winograd_weights.h"
