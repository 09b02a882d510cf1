// What the passes of a loop nest share. Offsets are worked out modulo 2^32, and so are right
// whenever they end up inside the binding.
#ifndef OF_NEST_GLSL
#define OF_NEST_GLSL

#ifdef OF_WIDE_INTEGERS
#define OF_INTEGER OF_INT64
#else
#define OF_INTEGER OF_INT32
#endif

#include "indexing.glsl"
#include "parameters.glsl"
#include "maths.glsl"
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;

// The grid's next index, from the fastest on. Its row has its first value and how many it takes.
of_integer of_next_index(inout uint rest, uint row) {
    const uvec3 axis = of_parameter(row).xyz;
    const uint place = rest % axis.z;
    rest /= axis.z;
    return of_int_add(of_int_of(axis.xy), of_integer(place));
}

// With OF_RESUMES an invocation takes only so many turns of its loops. It then saves its variables
// and the number of the loop that it is in, and the next dispatch finds its way back there. Loops
// are numbered from 1 in the order of their headings.
#define OF_UP_TO(index, stop) for (; of_int_lt(index, stop); index = of_int_add(index, of_integer(1)))
#ifdef OF_RESUMES
#define OF_FINISHED 0xffffffffu
uint of_resumed, of_paused, of_turns_left;

bool of_takes_turn(uint loop) {
    if (of_resumed > loop) return true;
    of_resumed = 0;
    if (of_turns_left == 0) {
        of_paused = loop;
        return false;
    }
    of_turns_left--;
    return true;
}
#define OF_UNLESS_PAST(loop) if (of_resumed <= loop)
#define OF_LOOP(loop, index, stop) OF_UP_TO(index, stop) if (!of_takes_turn(loop)) return; else
#else
#define OF_UNLESS_PAST(loop)
#define OF_LOOP(loop, index, stop) OF_UP_TO(index, stop)
#endif

// A sum keeps what each addition rounds away, and so has its digits however long it is.
#if OF_REAL >= OF_FLOAT32
void of_accumulate(inout of_real total, inout of_real lost, of_real term) {
    const of_pair sum = of_exact_sum(total, term);
    total = sum.x;
    lost = of_add(lost, sum.y);
}
of_real of_accumulated(of_real total, of_real lost) {
    return of_is_finite(lost) ? of_add(total, lost) : total;
}
#else
void of_accumulate(inout of_real total, inout of_real lost, of_real term) { total = of_add(total, term); }
of_real of_accumulated(of_real total, of_real lost) { return total; }
#endif

// Of equals the first stays, and NaN beats every number.
#define OF_SEEK(function, type, wins)                                                           \
    void function(inout type best, inout of_integer place, inout of_integer found, type value, \
                  of_integer index, bool seeks_max) {                                           \
        if (of_int_nonzero(found) && !(wins)) return;                                           \
        best = value;                                                                           \
        place = index;                                                                          \
        found = of_integer(1);                                                                  \
    }
OF_SEEK(of_seek, of_real, !of_isnan(best) && !(seeks_max ? of_le(value, best) : of_ge(value, best)))
OF_SEEK(of_int_seek, of_integer, seeks_max ? of_int_gt(value, best) : of_int_lt(value, best))

of_integer of_int_from_real(of_real a) {
    return of_int_of(of_convert(of_words(a), OF_COMPUTE, OF_INT64));
}

uvec2 of_own_bits(uvec2 bits, uint dtype) {
    const uint size = OF_SIZE_OF(dtype);
    return size == 8 ? bits : uvec2(size == 4 ? bits.x : bits.x & 0xffffu, 0);
}
of_integer of_stored_to_bits(of_real a, uint dtype) {
    return of_int_of(of_own_bits(of_convert(of_words(a), OF_COMPUTE, dtype), dtype));
}
of_real of_stored_from_bits(of_integer bits, uint dtype) {
    return of_real_of(of_convert(of_own_bits(of_int_words(bits), dtype), dtype, OF_COMPUTE));
}

#endif
