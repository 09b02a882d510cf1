/* For the exporter, which runs each step once to say how much stack a run takes. */
#define PAINTED_BYTES (512 << 10)

#include "opforge.h"
#include "stack.h"

of_status of_probed_run(of_entry_point run, const of_value *args, of_call *call, int64_t *used) {
    _Alignas(
        64) volatile of_status status; /* so the figure does not depend on the caller's frame */
    stack_probe(1);
    status = run(args, call);
    *used = (int64_t)stack_probe(0);
    return status;
}
