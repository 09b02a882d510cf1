/* Windows of one tap, which is moved bit for bit. */
#ifndef OF_WINDOW_PICK_H
#define OF_WINDOW_PICK_H

#include "opforge.h"

/* False, with nothing written, if `to` is neither row-major nor channels-last as `from` is. */
bool of_window_pick(const of_call *call, const of_tensor *to, const of_tensor *from, int64_t axes);

#endif
