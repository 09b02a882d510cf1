/* Refusals, and their words. Part of rules.h. */

/* Placeholders: %i int64_t, %b bool, %f double, %n of_scalar, %s text, %d of_dtype, %l of_ints,
 * %t const of_tensor *. */
of_status of_write_refusal(of_call *call, const char *format, ...);

#ifdef OF_NO_MESSAGES
/* The arguments are still compiled, but their text and the code that formats it are dropped. */
static inline of_status of_refuse_mutely(of_call *call) {
    return call->status == OF_OK ? call->status = OF_INVALID : call->status;
}
#define of_refuse(call, ...) \
    ((void)(0 && of_write_refusal(call, __VA_ARGS__)), of_refuse_mutely(call))
#else
#define of_refuse of_write_refusal
#endif
