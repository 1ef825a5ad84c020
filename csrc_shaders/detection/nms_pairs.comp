// Fills a band's matrix with the pairs of boxes that overlap. A workgroup compares THREADS boxes with one block.
// Only the words of a box's own block and of later ones are needed. Bits for boxes past the end are arbitrary.
#version 460
#include "include/common.glsl"

layout(push_constant) uniform Arguments {
  Source boxes;  // from the band's first
  Target matrix;
  ivec2 midpoint;
  Divisor blocks;
  uint count;
};

#include "detection/band.glsl"
#include "detection/overlap.glsl"

shared vec4 others[BLOCK];
shared float areas[BLOCK];

void main() {
  uint self = gl_LocalInvocationID.x, rows = group_index(), block = uint(split(rows, blocks));
  uint first = rows * uint(THREADS), row = first + self, end = (block + 1u) * uint(BLOCK);
  if (first >= end) return;
  if (self < uint(BLOCK)) {
    vec4 other = box_at(block * uint(BLOCK) + self);
    others[self] = other;
    areas[self] = area_of(other);
  }
  barrier();
  if (row >= end) return;
  vec4 box = box_at(row);
  float area = area_of(box);
  uint bits = 0u;
  for (int i = 0; i < BLOCK; i++) bits |= overlaps(box, area, others[i], areas[i]) ? 1u << i : 0u;
  store(word_at(Address(matrix), row, block), 4, uvec4(bits));
}
