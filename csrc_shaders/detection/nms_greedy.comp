// The greedy pass over one band, by one workgroup of BLOCKS invocations. Each holds a bit for each box of its block
// that is still kept. In each step one of them settles its own block, and the later ones then drop the boxes that the
// survivors overlap. The result has a byte for each box.
#version 460
#include "include/common.glsl"
#include "mask/bytes.glsl"

layout(push_constant) uniform Arguments {
  Source matrix, candidates;  // the boxes that earlier bands have left, or zeros for the first band
  Target kept;
  uint count, first_band;
};

#include "detection/band.glsl"

shared uint survivors[BLOCKS];

// Returns a word filled with bit `i` of `bits`. A `?:` for each box would be BLOCK branches in a row within the loop,
// which SwiftShader runs out of memory compiling.
uint spread(uint bits, int i) { return uint(int(bits << 31 - i) >> 31); }

void main() {
  uint self = gl_LocalInvocationID.x, first = self * uint(BLOCK), alive = first_band != 0u ? ~0u : 0u;
  if (first_band == 0u) {
    UNROLLED(i, BLOCK / 4) if (first + 4u * i < count)
      alive |= nonzero_bytes(load(advance(Address(candidates), int(first) + 4 * i, 1), 4).x) << 4 * i;
  }
  // Boxes past the end come last, and so cannot drop any other.
  for (uint step = 0u; step * uint(BLOCK) < count; step++) {
    uint block = self > step && first < count ? self : step;  // an invocation that needs none reads words that exist
    uvec4 words[BLOCK / 4];
    UNROLLED(i, BLOCK / 4) words[i] = load(word_at(Address(matrix), step * uint(BLOCK) + 4u * i, block), 16);
    if (self == step) {
      UNROLLED(i, BLOCK) alive &= ~(words[i / 4][i & 3] & ~1u << i & spread(alive, i));
      survivors[step] = alive;
    }
    barrier();
    uint settled = self > step ? survivors[step] : 0u;
    UNROLLED(i, BLOCK) alive &= ~(words[i / 4][i & 3] & spread(settled, i));
  }
  UNROLLED(i, BLOCK / 4) {
    uint at = first + 4u * i, bytes = (alive >> 4 * i & 15u) * 0x204081u & 0x01010101u;
    Address to = advance(Address(kept), int(at), 1);
    if (at + 4u <= count) store(to, 4, uvec4(bytes));
    else UNROLLED(j, 3) if (at + j < count) store(advance(to, j, 1), 1, uvec4(bytes >> 8 * j));
  }
}
