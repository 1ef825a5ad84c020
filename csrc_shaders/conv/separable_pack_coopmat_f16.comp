// Packs a matrix of weights as separable_weights.glsl describes, with zeros past its edges. A workgroup is one
// subgroup, and packs one fragment.
#version 460
#include "include/common.glsl"
#include "conv/separable_weights.glsl"

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor across;  // the fragments along n
  uint count;  // of fragments
  int outputs, channels, output_stride, channel_stride;
};

shared uvec4 chunks[FRAGMENT_CHUNKS];

// Returns the weights of one output for eight channels from `first`.
uvec4 load_chunk(int column, int first) {
  uvec4 bits = uvec4(0);
  UNROLLED(i, 8) if (column < outputs && first + i < channels)
    set_item(bits, i, 2, load(advance(Address(source), column * output_stride + (first + i) * channel_stride, 2), 2));
  return bits;
}

void main() {
  uint step = group_index();
  if (step >= count) return;
  int first_column = split(step, across) * FRAGMENT_N, lane = int(gl_SubgroupInvocationID);
  for (int i = lane; i < FRAGMENT_CHUNKS; i += SUBGROUP) {
    uint column = uint(i);
    int depth = 8 * split(column, FRAGMENT_K / 8);
    chunks[i] = load_chunk(first_column + int(column), int(step) * FRAGMENT_K + depth);
  }
  barrier();
  Right fragment;
  coopMatLoad(fragment, chunks, 0, FRAGMENT_K / 8, BY_COLUMNS);
  Address start = advance(Address(target), int(group_index()), 16 * FRAGMENT_CHUNKS);
  if (HOLDS_ONE_CHUNK(fragment)) {
    uvec4 bits;
    UNROLLED(i, 4) bits[i] = packFloat2x16(f16vec2(fragment[2 * i], fragment[2 * i + 1]));
    store(advance(start, lane, 16), 16, bits);
  } else for (int i = lane; i < FRAGMENT_CHUNKS; i += SUBGROUP) store(advance(start, i, 16), 16, chunks[i]);
}
