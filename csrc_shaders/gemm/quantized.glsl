// Reads and dequantizes weights in the layout of docs/quantization.md. A load holds weights of one row and one group.
// The including file's push constants must have `k` and `scales`.
layout(constant_id = 40) const int BITS = 8;  // of a weight: 8 if signed, or 4 if its group also has a minimum
layout(constant_id = 41) const int GROUP_SIZE = 0;  // weights that share a scale, or 0 for a whole row
layout(constant_id = 42) const int SCALE_TYPE = FLOAT32;

const int SCALE_BYTES = SIZE_OF(SCALE_TYPE) * (BITS == 4 ? 2 : 1);  // of a group
const int GROUP_DIVISOR = GROUP_SIZE == 0 ? 1 : GROUP_SIZE;

// Returns the index of a row's first group.
int first_group(uint row) { return int(GROUP_SIZE == 0 ? row : row * (uint(k - 1) / GROUP_DIVISOR + 1)); }

int group_of(uint depth) { return GROUP_SIZE == 0 ? 0 : int(depth / GROUP_DIVISOR); }

// Returns the address of the scale at k = `depth`, in the row that starts with group `first`.
Address scale_address(int first, uint depth) { return advance(Address(scales), first + group_of(depth), SCALE_BYTES); }

// Returns the offset in bytes of k = `depth` within a row.
int byte_of(uint depth) { return int(BITS == 4 ? depth / 2 : depth); }

// Loads `count` weights from k = `depth`, whose byte is at `at`.
uvec4 load_weights(Address at, uint depth, int count) {
  return count * BITS == 4 ? load(at, 1) >> depth % 2 * 4 : load(at, count * BITS / 8);
}

// Converting an integer is slow on some GPUs, so a level's bits go into the mantissa of a power of two. This returns that
// power of two plus a level of zero, for a level at bit `at`. A driver merges a mask and an exclusive or into one
// instruction only if at most one of them is a constant, so it must not know this one.
uint zero_level(int at) { return uint(150 - at) << 23 | (BITS == 4 ? 0u : 0x80u) << at | uint(k) >> 31; }

// Returns level `i` of a load.
float level_of(uvec4 weights, int i) {
  uint word = weights[i * BITS / 32 & 3];
  int at = i * BITS & 31;
  if (at + BITS > 23) {
    word >>= 16;
    at -= 16;
  }
  return uintBitsToFloat(word & (BITS == 4 ? 0xFu : 0xFFu) << at ^ zero_level(at)) - uintBitsToFloat(zero_level(at));
}

// Returns weight `i` of a load. `group` is the load of its scale.
float dequantized(uvec4 weights, int i, uvec4 group) {
  float scale = unpack(group, 0, SCALE_TYPE);
  if (BITS == 8) return level_of(weights, i) * scale;
  float minimum = unpack(group, 1, SCALE_TYPE);
  if (TYPE == FLOAT16) if (SCALE_TYPE == FLOAT16) {
    // High in the mantissa, a level times an fp16 scale is exact. The power of two can then be taken off the minimum.
    int nibble = i & 7, shift = nibble < 2 ? 15 : nibble < 5 ? 3 : -9, at = 4 * nibble + shift;
    uint word = shift > 0 ? weights[i / 8 & 3] << shift : weights[i / 8 & 3] >> 9;
    float raised = uintBitsToFloat(word & 0xFu << at ^ zero_level(at));
    float lowered = fma(-uintBitsToFloat(zero_level(at)), scale, minimum);
    return fma(raised, scale, lowered);
  }
  return fma(level_of(weights, i), scale, minimum);
}

#if !PORTABLE
// As `dequantized`, for weights 8 * `octet` onwards as eight fp16, two at a time. The scales must be fp16.
uvec4 dequantized_halves(uvec4 weights, int octet, uvec4 group) {
  const uint MASK = BITS == 4 ? 0x000F000F : 0x00FF00FF, ZERO = BITS == 4 ? 0x64006400 : 0x64806480;
  uint zero = ZERO | uint(k) >> 31;
  f16vec2 scale = unpackFloat2x16(group.x), apart[4];  // each has the weights that are 16 bits apart in a word
  UNROLLED(i, 4) {
    uint word = BITS == 4 ? weights[octet & 3] >> 4 * i : weights[2 * octet + i / 2 & 3] >> 8 * (i & 1);
    f16vec2 levels = unpackFloat2x16(word & MASK ^ zero) - unpackFloat2x16(zero);
    apart[i] = BITS == 4 ? fma(levels, scale.xx, scale.yy) : levels * scale.x;
  }
  uvec4 pairs = uvec4(packFloat2x16(f16vec2(apart[0].x, apart[1].x)), packFloat2x16(f16vec2(apart[0].y, apart[1].y)),
                      packFloat2x16(f16vec2(apart[2].x, apart[3].x)), packFloat2x16(f16vec2(apart[2].y, apart[3].y)));
  return BITS == 4 ? pairs.xzyw : pairs;
}
#endif

// Returns chunk `which` of a load. A chunk has `count` weights: eight of the 16-bit `type`, or up to four in fp32.
uvec4 dequantized_chunk(uvec4 weights, int which, uvec4 group, int count, int type) {
#if !PORTABLE
  if (count == 8 && type == FLOAT16 && SCALE_TYPE == FLOAT16) return dequantized_halves(weights, which, group);
#endif
  vec4 values[2] = {vec4(0), vec4(0)};
  UNROLLED(v, count) values[v / 4][v % 4] = dequantized(weights, which * count + v, group);
  return pack(values[0], values[1], count == 8 ? type : FLOAT32);
}
