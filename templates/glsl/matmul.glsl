// The matmul family. The op's shader declares its tensors and defines of_store_result, which
// applies the formula to one element of the product. runner/backends/vulkan/buffers/launchers/matmul.py chooses
// the path.
//
// A long sum is cut into parts. Their totals go to `of_partials`, and a last dispatch adds them.
#ifndef OF_MATMUL_GLSL
#define OF_MATMUL_GLSL

#include "products.glsl"

#define OF_TILES 0  // for which the host also defines OF_TILED
#define OF_DOTS 1
#define OF_TOTALS 2
layout(constant_id = 1) const uint OF_PATH = OF_TILES;
layout(constant_id = 2) const bool OF_SPLIT = false;
layout(constant_id = 3) const uint OF_ROWS = 4;  // of an invocation's tile; or 8
layout(constant_id = 4) const bool OF_LEFT_ALONG_K = true;  // which way each factor is dense
layout(constant_id = 5) const bool OF_RIGHT_ALONG_K = false;

OF_INPUT(1, of_left)
OF_INPUT(2, of_right)
OF_OUTPUT(3, of_partials)

// Positions are (column, row, matrix). A tensor's row of parameters is (strides, start).
uvec3 OF_PRODUCT_SIZE = of_parameter(0).xyz;
uint OF_DEPTH = of_parameter(0).w;
uint OF_PARTS = of_parameter(1).x;
uint OF_PART_DEPTH = of_parameter(1).y;
bool OF_RESUMES = of_parameter(1).z != 0;  // an earlier dispatch has left totals for these parts
uint OF_LANE_BITS = of_parameter(1).w;
uvec4 OF_LEFT = of_parameter(2);   // over (k, row, matrix)
uvec4 OF_RIGHT = of_parameter(3);  // over (k, column, matrix)

// Of the formula's tensors, the result first.
uint of_offset_in(uint tensor, of_position position) {
    const uvec4 view = of_parameter(4 + tensor);
    return view.w + of_offset_of(position, view.xyz);
}

void of_store_result(of_position position, of_real product);

void of_deliver(of_position position, uint part, of_real sum) {
    if (OF_SPLIT) {
        const uvec3 size = OF_PRODUCT_SIZE;
        const uint at = part * size.x * size.y * size.z + of_index_of(position, size);
        store_of_partials(at, OF_RESUMES ? of_add_term(load_of_partials(at), sum) : sum);
    } else {
        of_store_result(position, sum);
    }
}

// A workgroup is 16 by 8 invocations, and takes OF_STEP values of k at a time. Both tiles are
// kept k by k; the padding spreads the writes of a factor that is dense along k over the banks.
const uint OF_STEP = 16, OF_COLUMNS = 4, OF_ACROSS = 16, OF_DOWN = OF_GROUP_SIZE / OF_ACROSS;
const uint OF_TILE_WIDTH = OF_ACROSS * OF_COLUMNS, OF_TILE_HEIGHT = OF_DOWN * OF_ROWS;
const uint OF_LEFT_PITCH = OF_TILE_HEIGHT + 4, OF_RIGHT_PITCH = OF_TILE_WIDTH + 2;
const uint OF_MOST_ROWS = OF_BITS == 64 ? 4 : 8;
#ifdef OF_TILED
shared of_real of_left_tile[OF_STEP * (OF_DOWN * OF_MOST_ROWS + 4)], of_right_tile[OF_STEP * OF_RIGHT_PITCH];
#else
shared of_real of_left_tile[1], of_right_tile[OF_GROUP_SIZE];
#endif

void of_fetch_tiles(uvec3 corner, uint k, uint end) {
    const uvec4 left = OF_LEFT, right = OF_RIGHT;
    const uvec2 room = OF_PRODUCT_SIZE.xy - corner.xy;
    const uint left_at = left.w + k * left.x + corner.y * left.y + corner.z * left.z;
    const uint right_at = right.w + k * right.x + corner.x * right.y + corner.z * right.z;
    OF_UNROLLED(turn, OF_STEP * OF_TILE_HEIGHT / OF_GROUP_SIZE) {
        const uvec2 p = of_fetched(turn, uvec2(OF_STEP, OF_TILE_HEIGHT), OF_LEFT_ALONG_K);
        of_real value = of_real(0);
        if (k + p.x < end && p.y < room.y)
            value = load_of_left(left_at + p.x * left.x + p.y * left.y);
        of_left_tile[p.x * OF_LEFT_PITCH + p.y] = value;
    }
    OF_UNROLLED(turn, OF_STEP * OF_TILE_WIDTH / OF_GROUP_SIZE) {
        const uvec2 p = of_fetched(turn, uvec2(OF_STEP, OF_TILE_WIDTH), OF_RIGHT_ALONG_K);
        of_real value = of_real(0);
        if (k + p.x < end && p.y < room.x)
            value = load_of_right(right_at + p.x * right.x + p.y * right.y);
        of_right_tile[p.x * OF_RIGHT_PITCH + p.y] = value;
    }
}

// An invocation's columns are OF_ACROSS apart, so that the workgroup's stores are coalesced.
void of_multiply_tile() {
    const uvec3 size = OF_PRODUCT_SIZE, tile = uvec3(OF_TILE_WIDTH, OF_TILE_HEIGHT, 1);
    const uvec3 tiles = (size + tile - 1) / tile;
    const uint count = tiles.x * tiles.y * tiles.z, part = of_group_index() / count;
    if (part >= OF_PARTS) return;
    const uvec3 corner = uvec3(of_position_of(of_group_index() - part * count, tiles)) * tile;
    const uint column = gl_LocalInvocationIndex % OF_ACROSS;
    const uint row = gl_LocalInvocationIndex / OF_ACROSS * OF_ROWS;
    const uint end = min((part + 1) * OF_PART_DEPTH, OF_DEPTH);

    of_real totals[OF_MOST_ROWS * OF_COLUMNS], sums[OF_MOST_ROWS * OF_COLUMNS];
    OF_UNROLLED(i, OF_ROWS * OF_COLUMNS) totals[i] = of_real(0);
    for (uint block = part * OF_PART_DEPTH; block < end; block += OF_BLOCK) {
        OF_UNROLLED(i, OF_ROWS * OF_COLUMNS) sums[i] = of_real(0);
        for (uint k = block; k < min(block + OF_BLOCK, end); k += OF_STEP) {
            of_fetch_tiles(corner, k, end);
            barrier();
            for (uint i = 0; i < OF_STEP; i++) {
                of_real right[OF_COLUMNS];
                OF_UNROLLED(x, OF_COLUMNS)
                    right[x] = of_right_tile[i * OF_RIGHT_PITCH + column + x * OF_ACROSS];
                OF_UNROLLED(y, OF_ROWS) {
                    const of_real left = of_left_tile[i * OF_LEFT_PITCH + row + y];
                    OF_UNROLLED(x, OF_COLUMNS) {
                        const uint slot = y * OF_COLUMNS + x;
                        sums[slot] = of_add_product(sums[slot], left, right[x]);
                    }
                }
            }
            barrier();
        }
        OF_UNROLLED(i, OF_ROWS * OF_COLUMNS) totals[i] = of_add_term(totals[i], sums[i]);
    }

    OF_ROLLED(y, OF_ROWS) {
        OF_UNROLLED(x, OF_COLUMNS) {
            const uvec3 p = corner + uvec3(column + x * OF_ACROSS, row + y, 0);
            if (p.x < size.x && p.y < size.y) of_deliver(of_position(p), part, totals[x]);
        }
        OF_DROP_ROW(totals, OF_ROWS * OF_COLUMNS, OF_COLUMNS);
    }
}

// For products too thin to fill a tile, such as one row. A power of two of lanes share each
// element's sum: neighbouring invocations if `right` is dense along k, distant ones if it is not.
void of_multiply_dots() {
    const uvec3 size = OF_PRODUCT_SIZE;
    const uint count = size.x * size.y * size.z, local = gl_LocalInvocationIndex;
    const uint lanes = 1u << OF_LANE_BITS, per_group = OF_GROUP_SIZE >> OF_LANE_BITS;
    const uint groups = (count + per_group - 1) / per_group, part = of_group_index() / groups;
    if (part >= OF_PARTS) return;
    const uint lane = OF_RIGHT_ALONG_K ? local % lanes : local / per_group;
    const uint element = OF_RIGHT_ALONG_K ? local / lanes : local % per_group;
    const uint index = (of_group_index() - part * groups) * per_group + element;
    const of_position position = of_position_of(min(index, count - 1), size);

    const uvec4 left = OF_LEFT, right = OF_RIGHT;
    const uint left_at = left.w + of_offset_of(position, uvec3(0, left.yz));
    const uint right_at = right.w + of_offset_of(position, uvec3(right.y, 0, right.z));
    // A spare invocation has no terms, but must still reach every barrier.
    const uint end = index < count ? min((part + 1) * OF_PART_DEPTH, OF_DEPTH) : 0u;
    of_real total = of_real(0);
    for (uint block = part * OF_PART_DEPTH + lane; block < end; block += OF_BLOCK * lanes) {
        of_real sum = of_real(0);
        for (uint k = block; k < min(block + OF_BLOCK * lanes, end); k += lanes) {
            if (OF_PATH == OF_TOTALS) {
                sum = of_add_term(sum, load_of_partials(k * count + index));
            } else {
                const of_real factor = load_of_left(left_at + k * left.x);
                sum = of_add_product(sum, factor, load_of_right(right_at + k * right.x));
            }
        }
        total = of_add_term(total, sum);
    }

    const uint lane_stride = OF_RIGHT_ALONG_K ? 1u : per_group;
    for (uint apart = lanes / 2; apart > 0; apart /= 2) {
        if (lane >= apart && lane < 2 * apart) of_right_tile[local] = total;
        barrier();
        if (lane < apart) total = of_add_term(total, of_right_tile[local + apart * lane_stride]);
    }
    if (lane == 0 && index < count) of_deliver(position, part, total);
}

void main() {
#ifdef OF_TILED
    of_multiply_tile();
#else
    of_multiply_dots();
#endif
}

#endif
