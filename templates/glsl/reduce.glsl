// What every reduction shares. A workgroup takes a few rows, and deals each to a power of two of
// lanes, which then combine their results in shared memory.
//
// Unless OF_SPLIT, one dispatch makes every pass over whole rows. Otherwise each row is cut into
// parts, a workgroup for each, and there is a dispatch for each stage: it combines the parts'
// results of the earlier passes, makes its own pass, and leaves its results in `of_partials`.
#ifndef OF_REDUCE_GLSL
#define OF_REDUCE_GLSL

#include "indexing.glsl"
#include "maths.glsl"
#ifdef OF_SEARCHES
#include "extremes.glsl"
#endif
#include "tensors.glsl"

layout(local_size_x = OF_GROUP_SIZE) in;
layout(constant_id = 1) const bool OF_SPLIT = false;

OF_OUTPUT(OF_OPERANDS + 1, of_partials)
shared of_real of_lane_results[OF_GROUP_SIZE];

#define OF_SUM 0
#define OF_PROD 1
#define OF_MAX 2
#define OF_MIN 3
#define OF_FIRST OF_MAX  // to which only one element contributes

of_real of_identity(uint reducer) {
    if (reducer == OF_SUM || reducer == OF_PROD) return of_real(reducer == OF_PROD);
    return reducer == OF_MAX ? of_lowest() : of_highest();
}

of_real of_combine(uint reducer, of_real a, of_real b) {
    if (reducer == OF_SUM) return of_add_term(a, b);
    if (reducer == OF_PROD) return of_mul(a, b);
    return reducer == OF_MAX ? of_max(a, b) : of_min(a, b);
}

// An invocation's share of the work: elements first, first + lanes, ... of a row, up to `end`.
struct of_share {
    uint row, rows;
    uint lane, lanes, lane_stride;  // the stride is between the lanes' places in the workgroup
    uint part, parts, stage;
    uint first, end;
    uint row_at[OF_OPERANDS];
    of_nest along;
};

of_share of_find_share() {
    // Bits of the number of lanes; whether the rows are neighbours; the nest along a row; stage.
    const uvec4 tiling = of_parameter(0);
    // Of the parts: this dispatch's first, how many it has, how many there are, their length.
    const uvec4 parts = of_parameter(1);
    const of_nest rows = of_nest_at(2);
    of_share share;
    share.along = of_nest_at(tiling.z);
    share.rows = rows.count;
    share.parts = parts.z;
    share.stage = tiling.w;

    // Neighbouring invocations read neighbouring elements: of one row when the reduced dims are
    // innermost, and of neighbouring rows when they are not.
    const uint row_bits = findMSB(OF_GROUP_SIZE) - tiling.x, local = gl_LocalInvocationIndex;
    const bool across = tiling.y != 0;
    share.lanes = 1u << tiling.x;
    share.lane_stride = across ? 1u << row_bits : 1u;
    share.lane = across ? local >> row_bits : local & (share.lanes - 1);
    const uint tile = OF_SPLIT ? of_group_index() / parts.y : of_group_index();
    share.row = (tile << row_bits) + (across ? local & (share.lane_stride - 1) : local >> tiling.x);

    const uint part = OF_SPLIT ? of_group_index() - tile * parts.y : 0u;
    share.part = parts.x + part;
    share.first = part * parts.w + share.lane;
    // An invocation past the last row has no elements, but must still reach every barrier.
    share.end = share.row < rows.count ? min((part + 1) * parts.w, share.along.count) : 0u;
    of_locate(rows, min(share.row, rows.count - 1), share.row_at);
    return share;
}

// Where the pass ends; one that belongs to another stage is over before it starts.
uint of_end(of_share share, uint pass) { return !OF_SPLIT || pass == share.stage ? share.end : 0u; }
bool of_stops_after(of_share share, uint pass) { return OF_SPLIT && pass == share.stage; }
bool of_leads(of_share share) { return share.lane == 0 && share.row < share.rows; }

void of_locate_element(of_share share, uint index, out uint at[OF_OPERANDS]) {
    of_locate(share.along, index, at);
    OF_EACH_OPERAND(k) at[k] += share.row_at[k];
}

// From a lane's result to the row's. `number` counts the formula's reducers.
#define OF_DEFINE_FINISH(finish, type, lane_results, combine, from_words, to_words)               \
    type finish(of_share share, uint pass, uint number, uint reducer, type result) {              \
        const uint partials = (number * share.rows + share.row) * share.parts;                    \
        if (OF_SPLIT && pass < share.stage && share.row < share.rows)                             \
            for (uint part = share.lane; part < share.parts; part += share.lanes)                 \
                result = combine(reducer, result, from_words(read_of_partials(partials + part))); \
        const uint local = gl_LocalInvocationIndex;                                               \
        lane_results[local] = result;                                                             \
        barrier();                                                                                \
        for (uint apart = share.lanes / 2; apart > 0; apart /= 2) {                               \
            if (share.lane < apart) {                                                             \
                const type other = lane_results[local + apart * share.lane_stride];               \
                lane_results[local] = combine(reducer, lane_results[local], other);               \
            }                                                                                     \
            barrier();                                                                            \
        }                                                                                         \
        result = lane_results[local - share.lane * share.lane_stride];                            \
        barrier();                                                                                \
        if (of_stops_after(share, pass) && of_leads(share))                                       \
            write_of_partials(partials + share.part, to_words(result));                           \
        return result;                                                                            \
    }
OF_DEFINE_FINISH(of_finish, of_real, of_lane_results, of_combine, of_real_of, of_words)

#ifdef OF_REDUCES_INTEGERS
shared of_integer of_lane_integers[OF_GROUP_SIZE];

of_integer of_int_identity(uint reducer) {
    if (reducer == OF_SUM || reducer == OF_PROD) return of_integer(int(reducer == OF_PROD));
    return reducer == OF_MAX ? OF_INT_LOWEST : OF_INT_HIGHEST;
}

of_integer of_int_combine(uint reducer, of_integer a, of_integer b) {
    if (reducer == OF_SUM) return of_int_add(a, b);
    if (reducer == OF_PROD) return of_int_mul(a, b);
    return reducer == OF_MAX ? of_int_max(a, b) : of_int_min(a, b);
}
OF_DEFINE_FINISH(of_int_finish, of_integer, of_lane_integers, of_int_combine, of_int_of, of_int_words)
#endif

// ARGMAX and ARGMIN. The last operand is each element's position in its row.
#ifdef OF_SEARCHES
OF_INPUT(OF_OPERANDS, of_row_positions)
shared uint of_lane_positions[OF_GROUP_SIZE];

of_extreme of_consider(bool seeks_max, of_extreme best, of_real value, uint at[OF_OPERANDS]) {
    const uint position = read_of_row_positions(at[OF_OPERANDS - 1]).x;
    return of_better(best, of_extreme(value, position), seeks_max, false);
}

of_extreme of_lane_extreme(uint local) {
    return of_extreme(of_lane_results[local], of_lane_positions[local]);
}

// As of_finish. Of the partial results, it takes those of `number` and of the next number.
uint of_finish_search(of_share share, uint pass, uint number, bool seeks_max, of_extreme best) {
    const uint values = (number * share.rows + share.row) * share.parts;
    const uint positions = values + share.rows * share.parts;
    if (OF_SPLIT && pass < share.stage && share.row < share.rows) {
        for (uint part = share.lane; part < share.parts; part += share.lanes) {
            const of_real value = of_real_of(read_of_partials(values + part));
            const of_extreme other = of_extreme(value, read_of_partials(positions + part).x);
            best = of_better(best, other, seeks_max, false);
        }
    }

    const uint local = gl_LocalInvocationIndex;
    for (uint apart = share.lanes / 2; apart > 0; apart /= 2) {
        of_lane_results[local] = best.value;
        of_lane_positions[local] = best.position;
        barrier();
        if (share.lane < apart)
            best = of_better(best, of_lane_extreme(local + apart * share.lane_stride), seeks_max, false);
        barrier();
    }

    if (of_stops_after(share, pass) && of_leads(share)) {
        write_of_partials(values + share.part, of_words(best.value));
        write_of_partials(positions + share.part, uvec2(best.position, 0));
    }
    return best.position == OF_NOWHERE ? 0u : best.position;  // only the leading lane's is right
}
#endif

#endif
