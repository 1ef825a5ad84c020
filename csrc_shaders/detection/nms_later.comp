// Drops the boxes of later bands that overlap a box which a finished band has kept. A workgroup compares THREADS later
// boxes with THREADS of the band's. Several may drop the same box, but all write the same zero.
#version 460
#include "include/common.glsl"

layout(push_constant) uniform Arguments {
  Source boxes, settled;  // all three start at the band's first box
  Target kept;
  ivec2 midpoint;
  uint count;
};

#include "detection/band.glsl"
#include "detection/overlap.glsl"

const int BAND = BLOCK * BLOCKS;
shared vec4 others[THREADS];
shared float areas[THREADS];
shared uint survivors;

void main() {
  uint self = gl_LocalInvocationID.x, group = group_index();
  uint other = uint(split(group, BAND / THREADS) * THREADS) + self, later = uint(BAND) + group * uint(THREADS) + self;
  if (self == 0u) survivors = 0u;
  barrier();
  if (load(advance(Address(settled), int(other), 1), 1).x != 0u) {
    uint slot = atomicAdd(survivors, 1u);  // their order does not matter
    vec4 survivor = box_at(other);
    others[slot] = survivor;
    areas[slot] = area_of(survivor);
  }
  barrier();
  if (later >= count) return;
  vec4 box = box_at(later);
  float area = area_of(box);
  bool dropped = false;
  for (uint i = 0u; i < survivors && !dropped; i++) dropped = overlaps(others[i], areas[i], box, area);
  if (dropped) store(advance(Address(kept), int(later), 1), 1, uvec4(0));
}
