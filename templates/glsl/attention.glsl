// softmax(formula(q k')) v with a running maximum and sum; see docs/attention.md. The generated
// shader declares the formula's operands and defines of_score and of_highest_score.
// runner/backends/vulkan/buffers/launchers/attention.py chooses the paths.
//
// A matrix is the keys and values of one head. Its rows are the queries of all the heads that share
// it. A long row is cut into parts, whose records go to `of_partials`, and a last dispatch merges them.
#ifndef OF_ATTENTION_GLSL
#define OF_ATTENTION_GLSL

#include "products.glsl"

#define OF_TILES 0
#define OF_SIZES 1
#define OF_MERGE 2
layout(constant_id = 1) const uint OF_PATH = OF_TILES;
layout(constant_id = 2) const bool OF_SPLIT = false;
layout(constant_id = 3) const uint OF_ROWS = 4;   // of an invocation's tile; or 2 or 1
layout(constant_id = 4) const uint OF_SPANS = 1;  // of OF_SPAN columns, in a row of the result
layout(constant_id = 5) const bool OF_SKIPS = false;
layout(constant_id = 6) const bool OF_KEYS_ALONG_K = true;  // which way each is dense
layout(constant_id = 7) const bool OF_VALUES_ALONG_K = false;

// First the sizes of each block: its largest key and value. Then a record for each part of each row:
// its maximum, its sum, and the row of the result before it is divided by that.
OF_OUTPUT(1, of_partials)
OF_OUTPUT(2, out)
OF_INPUT(3, queries)
OF_INPUT(4, keys)
OF_INPUT(5, values)
const uint OF_OUT = 0, OF_Q = 1, OF_K = 2, OF_V = 3;  // in the nests; the formula's operands follow

uint OF_KEY_COUNT = of_parameter(0).x;
uint OF_DEPTH = of_parameter(0).y;
uint OF_WIDTH = of_parameter(0).z;
int OF_SHIFT = int(of_parameter(0).w);  // weights are 2^OF_SHIFT too small, so no sum overflows
uint OF_PARTS = of_parameter(1).x;
uint OF_PART_KEYS = of_parameter(1).y;
bool OF_RESUMES = of_parameter(1).z != 0;  // an earlier dispatch has left records for these parts
bool OF_IS_GUARDED = of_parameter(1).w != 0;
of_real OF_QUERY_FACTOR = of_real_of(of_parameter(2).xy);
of_real OF_KEY_FACTOR = of_real_of(of_parameter(3).xy);
uint OF_ROWS_NEST = of_parameter(4).x;
uint OF_RECORDS = of_parameter(4).y;
const uint OF_MATRICES_NEST = 5 + OF_OPERANDS;
uint OF_MATRIX_COUNT = of_parameter(OF_MATRICES_NEST).x;
uint OF_ROW_COUNT = of_parameter(OF_ROWS_NEST).x;

uint of_row_at[OF_OPERANDS];

void of_locate_row(uint matrix, uint row) {
    uint within[OF_OPERANDS];
    of_locate(of_nest_at(OF_MATRICES_NEST), matrix, of_row_at);
    of_locate(of_nest_at(OF_ROWS_NEST), row, within);
    OF_EACH_OPERAND(k) of_row_at[k] += within[k];
}

// In the invocation's row. `place` is along the depth, or along the width of values and results.
uint of_offset_in(uint tensor, uint key, uint place) {
    const uvec2 steps = of_parameter(5 + tensor).xy;
    return of_row_at[tensor] + key * steps.x + place * steps.y;
}

of_real of_query(uint d) { return of_mul(load_queries(of_offset_in(OF_Q, 0, d)), OF_QUERY_FACTOR); }
of_real of_key(uint key, uint d) { return of_mul(load_keys(of_offset_in(OF_K, key, d)), OF_KEY_FACTOR); }
of_real of_value(uint key, uint column) { return load_values(of_offset_in(OF_V, key, column)); }

of_real of_score(uint key, of_real product);
// For a dot product of up to that size. NaN if the score may be NaN, or if nothing is known.
of_real of_highest_score(uint key, of_real product);

// Both products are tiled as in matmul.glsl: 16 by 8 invocations take OF_STEP terms at a time, and
// each has OF_ROWS by 4 sums. For the softmax between them, OF_LANES neighbours share a row.
const uint OF_STEP = 16, OF_ACROSS = 16, OF_DOWN = OF_GROUP_SIZE / OF_ACROSS, OF_SPAN = 4 * OF_ACROSS;
const uint OF_HEIGHT = OF_DOWN * OF_ROWS, OF_LANES = OF_GROUP_SIZE / OF_HEIGHT;
const uint OF_MOST_ROWS = OF_BITS == 64 ? 1 : 4, OF_MOST_SUMS = 8;
const uint OF_LEFT_PITCH = OF_DOWN * OF_MOST_ROWS + 4, OF_RIGHT_PITCH = OF_SPAN + 2;
#define of_reals OF_LITERAL(vec4, dvec4)

shared of_real of_left_tile[OF_SPAN * OF_LEFT_PITCH];    // queries, then scores, then weights
shared of_real of_right_tile[OF_STEP * OF_RIGHT_PITCH];  // keys, then values
shared of_real of_exchanged[OF_GROUP_SIZE], of_row_factors[OF_DOWN * OF_MOST_ROWS];
shared uint of_row_results[OF_DOWN * OF_MOST_ROWS], of_shown_until;

uint OF_LINE = gl_LocalInvocationIndex / OF_LANES, OF_LANE = gl_LocalInvocationIndex % OF_LANES;
uint OF_FIRST_LINE = gl_LocalInvocationIndex / OF_ACROSS * OF_ROWS;
uint OF_FIRST_COLUMN = gl_LocalInvocationIndex % OF_ACROSS;  // the others are OF_ACROSS apart

// The sum or the maximum among so many neighbours, each of which gets it.
of_real of_joined(of_real own, uint lanes, bool is_sum) {
    const uint first = gl_LocalInvocationIndex / lanes * lanes;
    of_exchanged[gl_LocalInvocationIndex] = own;
    barrier();
    of_real joined = of_exchanged[first];
    for (uint i = first + 1; i < first + lanes; i++)
        joined = is_sum ? of_add_term(joined, of_exchanged[i]) : of_max(joined, of_exchanged[i]);
    barrier();
    return joined;
}

// What scores are measured from. Where all so far are masked, each must get a weight of 0.
of_real of_base(of_real top) { return of_eq(top, of_lowest()) ? of_real(0) : top; }

// The sums of a wholly masked row are 0, or NaN if a value is not finite.
of_real of_normaliser(of_real total) {
    return of_is_zero(total) ? (OF_IS_GUARDED ? of_real(1) : of_nan()) : of_div(1, total);
}

uint of_blocks() { return (OF_KEY_COUNT + OF_SPAN - 1) / OF_SPAN; }
uint of_sizes_at(uint matrix, uint block) { return 2 * (matrix * of_blocks() + block / OF_SPAN); }
uint of_record_at(uint part, uint matrix, uint row) {
    return OF_RECORDS + ((part * OF_MATRIX_COUNT + matrix) * OF_ROW_COUNT + row) * (2 + OF_WIDTH);
}

// A workgroup for each block of keys. NaN is the largest size.
void of_find_sizes() {
    const uint matrix = of_group_index() / of_blocks(), block = of_group_index() % of_blocks() * OF_SPAN;
    if (matrix >= OF_MATRIX_COUNT) return;
    const uint count = min(OF_SPAN, OF_KEY_COUNT - block), local = gl_LocalInvocationIndex;
    of_locate_row(matrix, 0);
    of_real key = 0, value = 0;
    for (uint turn = 0; turn * OF_GROUP_SIZE + local < count * OF_DEPTH; turn++) {
        const uvec2 p = of_fetched(turn, uvec2(OF_DEPTH, count), OF_KEYS_ALONG_K);
        key = of_max(key, of_abs(of_key(block + p.y, p.x)));
    }
    for (uint turn = 0; turn * OF_GROUP_SIZE + local < count * OF_WIDTH; turn++) {
        const uvec2 p = of_fetched(turn, uvec2(count, OF_WIDTH), OF_VALUES_ALONG_K);
        value = of_max(value, of_abs(of_value(block + p.x, p.y)));
    }
    key = of_joined(key, OF_GROUP_SIZE, false), value = of_joined(value, OF_GROUP_SIZE, false);
    if (local < 2) store_of_partials(of_sizes_at(matrix, block) + local, local == 0 ? key : value);
}

// Whether every row of the tile would give each key a weight of 0, whatever the dot products are.
bool of_is_hidden(uint matrix, uint block, uint end, of_real largest_query, of_real top) {
    const uint sizes = of_sizes_at(matrix, block);
    of_real limit = of_mul(of_mul(largest_query, load_of_partials(sizes)), 1.001 * OF_DEPTH);
    limit = of_is_finite(limit) ? limit : of_nan();
    bool is_hidden = of_is_finite(load_of_partials(sizes + 1));  // 0 times infinity is NaN
    for (uint key = block + OF_LANE; is_hidden && key < end; key += OF_LANES) {
        const of_real highest = of_highest_score(key, limit);
        is_hidden = of_eq(highest, of_lowest()) || of_lt(of_sub(highest, top), -OF_EXP_LIMIT);
    }
    if (!is_hidden) atomicMax(of_shown_until, end);
    barrier();
    is_hidden = of_shown_until < end;
    barrier();
    return is_hidden;
}

// Adds OF_STEP terms, from that line of the left tile on.
void of_multiply_tiles(inout of_reals sums[OF_MOST_ROWS], uint first) {
    barrier();
    for (uint i = 0; i < OF_STEP; i++) {
        const uint at = i * OF_RIGHT_PITCH + OF_FIRST_COLUMN;
        const of_reals right = of_reals(of_right_tile[at], of_right_tile[at + OF_ACROSS],
                                        of_right_tile[at + 2 * OF_ACROSS], of_right_tile[at + 3 * OF_ACROSS]);
        OF_UNROLLED(y, OF_ROWS) {
            const of_real left = of_left_tile[(first + i) * OF_LEFT_PITCH + OF_FIRST_LINE + y];
            sums[y] = fma(of_reals(left), right, sums[y]);
        }
    }
    barrier();
}

// Into the left tile, key by key.
void of_find_dots(uint block, uint end) {
    of_reals sums[OF_MOST_ROWS];
    OF_UNROLLED(y, OF_ROWS) sums[y] = of_reals(0);
    for (uint first = 0; first < OF_DEPTH; first += OF_STEP) {
        OF_UNROLLED(turn, OF_STEP / OF_LANES) {
            const uint d = turn * OF_LANES + OF_LANE;
            of_real query = 0;
            if (first + d < OF_DEPTH) query = of_query(first + d);
            of_left_tile[d * OF_LEFT_PITCH + OF_LINE] = query;
        }
        OF_UNROLLED(turn, OF_STEP * OF_SPAN / OF_GROUP_SIZE) {
            const uvec2 p = of_fetched(turn, uvec2(OF_STEP, OF_SPAN), OF_KEYS_ALONG_K);
            of_real key = 0;
            if (first + p.x < OF_DEPTH && block + p.y < end) key = of_key(block + p.y, first + p.x);
            of_right_tile[p.x * OF_RIGHT_PITCH + p.y] = key;
        }
        of_multiply_tiles(sums, 0);
    }
    OF_UNROLLED(y, OF_ROWS) OF_UNROLLED(x, 4)
        of_left_tile[(OF_FIRST_COLUMN + x * OF_ACROSS) * OF_LEFT_PITCH + OF_FIRST_LINE + y] = sums[y][x];
    barrier();
}

// Turns those into weights, and leaves the factor by which each row's earlier sums shrink. `total`
// is this invocation's share of the row's.
void of_weigh(uint block, uint end, inout of_real top, inout of_real total) {
    of_real highest = top;
    OF_ROLLED(turn, OF_SPAN / OF_LANES) {
        const uint key = turn * OF_LANES + OF_LANE, at = key * OF_LEFT_PITCH + OF_LINE;
        of_real score = of_lowest();
        if (block + key < end) score = of_score(block + key, of_left_tile[at]);
        of_left_tile[at] = score;
        highest = of_max(highest, score);
    }
    highest = of_joined(highest, OF_LANES, false);
    const of_real base = of_base(highest), kept = of_exp(of_sub(top, base));
    of_real sum = 0;
    OF_ROLLED(turn, OF_SPAN / OF_LANES) {
        const uint at = (turn * OF_LANES + OF_LANE) * OF_LEFT_PITCH + OF_LINE;
        const of_real weight = of_scaled_exp(of_sub(of_left_tile[at], base), -OF_SHIFT);
        of_left_tile[at] = weight;
        sum = of_add_term(sum, weight);
    }
    top = highest, total = fma(total, kept, sum);
    if (OF_LANE == 0) of_row_factors[OF_LINE] = kept;
}

// `totals` is [OF_SPANS, OF_ROWS].
void of_add_values(uint block, uint end, inout of_reals totals[OF_MOST_SUMS]) {
    OF_UNROLLED(span, OF_SPANS) {
        of_reals sums[OF_MOST_ROWS];
        OF_UNROLLED(y, OF_ROWS) sums[y] = of_reals(0);
        for (uint first = block; first < end; first += OF_STEP) {
            OF_UNROLLED(turn, OF_STEP * OF_SPAN / OF_GROUP_SIZE) {
                const uvec2 p = of_fetched(turn, uvec2(OF_STEP, OF_SPAN), OF_VALUES_ALONG_K);
                const uint column = span * OF_SPAN + p.y;
                of_real value = 0;
                if (first + p.x < end && column < OF_WIDTH) value = of_value(first + p.x, column);
                of_right_tile[p.x * OF_RIGHT_PITCH + p.y] = value;
            }
            of_multiply_tiles(sums, first - block);
        }
        OF_UNROLLED(y, OF_ROWS) {
            const uint slot = span * OF_ROWS + y;
            totals[slot] = fma(totals[slot], of_reals(of_row_factors[OF_FIRST_LINE + y]), sums[y]);
        }
    }
}

// The (column, line) in the tile of one of `totals`.
uvec2 of_place_of(uint slot, uint x) {
    return uvec2(slot / OF_ROWS * OF_SPAN + x * OF_ACROSS + OF_FIRST_COLUMN, OF_FIRST_LINE + slot % OF_ROWS);
}

// A workgroup takes a tile of rows through one part of the keys, a block at a time.
void of_attend() {
    const uint tiles = (OF_ROW_COUNT + OF_HEIGHT - 1) / OF_HEIGHT, group = of_group_index();
    const uint matrix = group / tiles % OF_MATRIX_COUNT, part = group / tiles / OF_MATRIX_COUNT;
    if (part >= OF_PARTS) return;
    // Under a causal mask the last rows take longest, so they go first. Spare lines repeat a row.
    const uint corner = (tiles - 1 - group % tiles) * OF_HEIGHT;
    const uvec2 room = uvec2(OF_WIDTH, OF_ROW_COUNT - corner);
    const uint row = corner + min(OF_LINE, room.y - 1), record = of_record_at(part, matrix, row);
    of_locate_row(matrix, row);

    of_real top = of_lowest(), total = 0, largest_query = 0;
    of_reals totals[OF_MOST_SUMS];
    OF_UNROLLED(slot, OF_SPANS * OF_ROWS) totals[slot] = of_reals(0);
    if (OF_SPLIT && OF_RESUMES) {
        top = load_of_partials(record);
        if (OF_LANE == 0) total = load_of_partials(record + 1);
        OF_UNROLLED(slot, OF_SPANS * OF_ROWS) OF_UNROLLED(x, 4) {
            const uvec2 p = min(of_place_of(slot, x), room - 1);
            totals[slot][x] = load_of_partials(of_record_at(part, matrix, corner + p.y) + 2 + p.x);
        }
    }
    if (OF_SKIPS) {
        if (gl_LocalInvocationIndex == 0) of_shown_until = 0;
        for (uint d = OF_LANE; d < OF_DEPTH; d += OF_LANES)
            largest_query = of_max(largest_query, of_abs(of_query(d)));
        largest_query = of_joined(largest_query, OF_LANES, false);
    }

    const uint last = min((part + 1) * OF_PART_KEYS, OF_KEY_COUNT);
    for (uint block = part * OF_PART_KEYS; block < last; block += OF_SPAN) {
        const uint end = min(block + OF_SPAN, last);
        if (OF_SKIPS) {
            if (of_is_hidden(matrix, block, end, largest_query, top)) continue;
        }
        of_find_dots(block, end);
        of_weigh(block, end, top, total);
        of_add_values(block, end, totals);
    }

    if (OF_SPLIT) memoryBarrierBuffer();  // the records have been read before they are written
    total = of_joined(total, OF_LANES, true);
    if (OF_LANE == 0 && OF_LINE < room.y) {
        if (OF_SPLIT) {
            store_of_partials(record, top);
            store_of_partials(record + 1, total);
        } else {
            of_row_factors[OF_LINE] = of_normaliser(total);
        }
        of_row_results[OF_LINE] = OF_SPLIT ? record + 2 : of_row_at[OF_OUT];
    }
    barrier();
    OF_ROLLED(slot, OF_SPANS * OF_ROWS) {
        OF_UNROLLED(x, 4) {
            const uvec2 p = of_place_of(slot, x);
            if (all(lessThan(p, room))) {
                const uint at = of_row_results[p.y], step = of_parameter(5 + OF_OUT).y;
                if (OF_SPLIT) store_of_partials(at + p.x, totals[0][x]);
                else store_out(at + p.x * step, totals[0][x] * of_row_factors[p.y]);
            }
        }
        OF_DROP_ROW(totals, OF_SPANS * OF_ROWS, 1);
    }
}

// An invocation for each element of the result.
void of_merge() {
    const uint index = of_invocation_index(OF_GROUP_SIZE);
    if (index >= OF_WIDTH * OF_ROW_COUNT * OF_MATRIX_COUNT) return;
    const uvec3 p = uvec3(of_position_of(index, uvec3(OF_WIDTH, OF_ROW_COUNT, OF_MATRIX_COUNT)));
    of_real top = of_lowest(), total = 0, sum = 0;
    for (uint part = 0; part < OF_PARTS; part++)
        top = of_max(top, load_of_partials(of_record_at(part, p.z, p.y)));
    for (uint part = 0; part < OF_PARTS; part++) {
        const uint record = of_record_at(part, p.z, p.y);
        const of_real kept = of_exp(of_sub(load_of_partials(record), of_base(top)));
        total = fma(load_of_partials(record + 1), kept, total);
        sum = fma(load_of_partials(record + 2 + p.x), kept, sum);
    }
    of_locate_row(p.z, p.y);
    store_out(of_offset_in(OF_OUT, 0, p.x), sum * of_normaliser(total));
}

void main() {
    if (OF_PATH == OF_TILES) of_attend();
    else if (OF_PATH == OF_SIZES) of_find_sizes();
    else of_merge();
}

#endif
