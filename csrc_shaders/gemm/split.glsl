// Lets cooperative.glsl multiply fp32 operands. Each is split into a high and a low bf16, and a product is
// high * low + high * high + low * high. A tile has two "planes" along k: high then low for A, and low then high for B.
// Depths alternate between the planes, which gives the first and last products; `multiply_across` adds the other.

const float LARGEST = 3.3895314e38;  // in bf16

uint rounded_pair(vec2 values) { return packUint2x16(bfloat16BitsToUintEXT(bf16vec2(values))); }

// Writes a chunk of eight fp32 values to both planes. The high part is always finite, so an infinity or a NaN is in the
// low part alone, and meets only the other operand's high part.
void put_split(bool is_b, uint row, uint depth, uvec4 first, uvec4 second) {
  uvec4 high, low;
  UNROLLED(i, 4) {
    uvec4 source = i < 2 ? first : second;
    vec2 values = uintBitsToFloat(i % 2 == 0 ? source.xy : source.zw);
    high[i] = rounded_pair(clamp(values, -LARGEST, LARGEST));
    low[i] = rounded_pair(values - vec2(unpack(uvec4(high[i]), 0, BFLOAT16), unpack(uvec4(high[i]), 1, BFLOAT16)));
  }
  put(is_b, row, depth, is_b ? low : high);
  put(is_b, row, depth + TILE_K, is_b ? high : low);
}
