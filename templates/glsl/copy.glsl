// The whole of the copy family: target = source, broadcast and converted. Within one dtype the
// bits are never looked at, so NaN payloads and denormals survive.
#define OF_OPERANDS 2
#include "elements.glsl"

layout(constant_id = 2) const bool TRANSPOSES = false;  // the host then also defines OF_TILED

OF_OUTPUT(1, target)
OF_INPUT(2, source)

uvec2 converted(uvec2 bits) {
    if (OF_DTYPE(source) == OF_DTYPE(target)) return bits;
    return of_convert_bound(bits, OF_DTYPE(source), OF_DTYPE(target));
}

// The spare column puts the elements of a column in different banks.
const uint TILE = 32, TILE_WORDS = TILE * (TILE + 1);
#ifdef OF_TILED
shared uint tile[2 * TILE_WORDS];
#else
shared uint tile[1];
#endif

// The target is dense along x and the source along y. A workgroup turns one tile round in shared
// memory, so that both its reads and its writes are coalesced. The nest is over the other dims.
void transpose_tile() {
    const uvec4 plane = of_parameter(0);  // its size, the source's x stride, the target's y stride
    const of_nest planes = of_nest_at(1);
    const uvec3 tiles = uvec3((plane.xy + TILE - 1) / TILE, planes.count);
    if (of_group_index() >= tiles.x * tiles.y * tiles.z) return;
    const uvec3 place = uvec3(of_position_of(of_group_index(), tiles));
    const uvec2 corner = place.xy * TILE;
    uint at[OF_OPERANDS];
    of_locate(planes, place.z, at);

    const uint along = gl_LocalInvocationIndex % TILE, first = gl_LocalInvocationIndex / TILE;
    const uint lines = OF_GROUP_SIZE / TILE;
    OF_EACH_LANE(i, TILE / lines) {
        const uvec2 inside = uvec2(first + i * lines, along), p = corner + inside;
        if (all(lessThan(p, plane.xy))) {
            const uvec2 bits = converted(read_source(at[1] + p.x * plane.z + p.y));
            const uint slot = inside.x * (TILE + 1) + inside.y;
            tile[slot] = bits.x;
            if (OF_SIZE(target) == 8) tile[TILE_WORDS + slot] = bits.y;
        }
    }
    barrier();
    OF_EACH_LANE(i, TILE / lines) {
        const uvec2 inside = uvec2(along, first + i * lines), p = corner + inside;
        if (all(lessThan(p, plane.xy))) {
            const uint slot = inside.x * (TILE + 1) + inside.y;
            const uint high = OF_SIZE(target) == 8 ? tile[TILE_WORDS + slot] : 0u;
            write_target(at[0] + p.y * plane.w + p.x, uvec2(tile[slot], high));
        }
    }
}

void copy_elements() {
    uint at[OF_OPERANDS], stride[OF_OPERANDS];
    if (!of_locate_elements(0, at, stride)) return;
    of_quad quad = read4_source(at[1], stride[1]);
    OF_EACH_LANE(lane, OF_WIDTH) quad[lane] = converted(quad[lane]);
    write4_target(at[0], quad);
}

void main() {
    if (TRANSPOSES) transpose_tile();
    else copy_elements();
}
