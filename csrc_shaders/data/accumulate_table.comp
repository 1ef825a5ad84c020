// Adds each exact sum in a table to the target's element at the same offset. Where a sum is zero it writes nothing,
// which leaves the gaps of a strided target alone.
#version 460
#include "include/common.glsl"
#include "data/accumulate.glsl"
#include "data/exact_sums.glsl"

layout(push_constant) uniform Arguments {
  Source table;
  Target target;
  uvec2 alpha;
  uint count;
};

// Returns two signed digits as a 64-bit integer.
uvec2 joined(uint low, uint high) { return uvec2(low, high - (low >> 31)); }

// Rounds a sum to the bits of an fp32. Its two highest digits have more than enough bits for that.
uint rounded(Address entry) {
  uvec4 words[3];
  UNROLLED(i, 3) words[i] = load(advance(entry, i, 16), 16);
  uint flags = words[2].z, below = 0u;
  if (flags != 0u) return floatBitsToUint(flags == ABOVE ? INFINITY : flags == BELOW ? -INFINITY : NOT_A_NUMBER);
  uvec2 leading = uvec2(0);
  int scale = 0;
  UNROLLED(i, 10) {
    uint digit = words[i >> 2][i & 3];
    if (digit != 0u) {
      leading = joined(below, digit);
      scale = 32 * (i - 1) + UNIT;
    }
    below = digit;
  }
  uint bits = floatBitsToUint(integer_to_float(leading, true));
  int exponent = int(bits >> 23 & 0xFFu) + scale;
  return exponent <= 0 ? 0u : exponent >= 0xFF ? bits & 0x80000000u | 0x7F800000u : bits + (uint(scale) << 23);
}

void main() {
  if (item_index() >= count) return;
  Address entry = advance(Address(table), int(item_index()), ENTRY_SIZE);
  Address to = advance(Address(target), int(item_index()), SIZE);
  uvec2 digits = load(entry, 8).xy;
  Sum sum = INTEGER ? joined(digits.x, digits.y) : Sum(rounded(entry), 0);
  if (sum != Sum(0)) store(to, SIZE, updated(term(load(to, SIZE), 0), sum, alpha));
}
