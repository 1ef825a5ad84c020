// Reads and dequantizes weights in the layout of docs/quantization.md. A load holds weights of one row and one group.
// The including file's push constants must have `k` and `scales`.
layout(constant_id = 40) const int BITS = 8;  // of a weight: 8 if signed, or 4 if its group also has a minimum
layout(constant_id = 41) const int GROUP_SIZE = 0;  // weights that share a scale, or 0 for a whole row
layout(constant_id = 42) const int SCALE_TYPE = FLOAT32;

const int SCALE_BYTES = SIZE_OF(SCALE_TYPE) * (BITS == 4 ? 2 : 1);  // of a group
const int GROUP_DIVISOR = GROUP_SIZE == 0 ? 1 : GROUP_SIZE;

// Returns the index of a row's first group.
int first_group(uint row) { return int(GROUP_SIZE == 0 ? row : row * (uint(k - 1) / GROUP_DIVISOR + 1)); }

// Returns the address of the scale at k = `depth`, in the row that starts with group `first`.
Address scale_address(int first, uint depth) {
  return advance(Address(scales), first + (GROUP_SIZE == 0 ? 0 : int(depth / GROUP_DIVISOR)), SCALE_BYTES);
}

// Returns the offset in bytes of k = `depth` within a row.
int byte_of(uint depth) { return int(BITS == 4 ? depth / 2 : depth); }

// Loads `count` weights from k = `depth`, whose byte is at `at`.
uvec4 load_weights(Address at, uint depth, int count) {
  return count * BITS == 4 ? load(at, 1) >> depth % 2 * 4 : load(at, count * BITS / 8);
}

// Returns weight `i` of a load. `group` is the load of its scale.
// Converting an integer is slow on some GPUs, so its bits go into the mantissa of a power of two, which is subtracted.
float dequantized(uvec4 weights, int i, uvec4 group) {
  const uint MASK = BITS == 4 ? 0xF : 0xFF, SIGN = BITS == 4 ? 0 : 0x80;
  uint word = weights[i * BITS / 32 & 3];
  int at = i * BITS & 31;
  if (at + BITS > 23) {
    word >>= 16;
    at -= 16;
  }
  uint zero = uint(150 - at) << 23 | SIGN << at;
  float level = uintBitsToFloat(word & MASK << at ^ zero) - uintBitsToFloat(zero);
  float scale = unpack(group, 0, SCALE_TYPE);
  return BITS == 4 ? fma(level, scale, unpack(group, 1, SCALE_TYPE)) : level * scale;
}

#if !PORTABLE
// As `dequantized`, for weights 8 * `octet` onwards as eight fp16, two at a time. The scales must be fp16.
uvec4 dequantized_halves(uvec4 weights, int octet, uvec4 group) {
  const uint MASK = BITS == 4 ? 0x000F000F : 0x00FF00FF, ZERO = BITS == 4 ? 0x64006400 : 0x64806480;
  f16vec2 scale = unpackFloat2x16(group.x), apart[4];  // each has the weights that are 16 bits apart in a word
  UNROLLED(i, 4) {
    uint word = BITS == 4 ? weights[octet & 3] >> 4 * i : weights[2 * octet + i / 2 & 3] >> 8 * (i & 1);
    f16vec2 levels = unpackFloat2x16(word & MASK ^ ZERO) - unpackFloat2x16(ZERO);
    apart[i] = BITS == 4 ? fma(levels, scale.xx, scale.yy) : levels * scale.x;
  }
  uvec4 pairs = uvec4(packFloat2x16(f16vec2(apart[0].x, apart[1].x)), packFloat2x16(f16vec2(apart[0].y, apart[1].y)),
                      packFloat2x16(f16vec2(apart[2].x, apart[3].x)), packFloat2x16(f16vec2(apart[2].y, apart[3].y)));
  return BITS == 4 ? pairs.xzyw : pairs;
}
#endif
