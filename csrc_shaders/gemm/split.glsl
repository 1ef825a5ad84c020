// Lets cooperative.glsl multiply fp32 operands. Each is split into a high and a low bf16, and a product is
// high * low + high * high + low * high. A tile has two "planes" along k: high then low for A, and low then high for B.
// Depths alternate between the planes, which gives the first and last products; `multiply_across` adds the other.
// The parts are rounded by hand, since a driver's conversion to bf16 may truncate, as NVIDIA's does.

const float LARGEST = 3.3895314e38;  // in bf16
const float NUDGE = 1.0026;  // adds about half a bf16 step, so that truncating then rounds, and keeps a NaN

uint upper_halves(uvec2 bits) { return bits.x >> 16 | bits.y & 0xFFFF0000u; }

// Writes a chunk of eight fp32 values to both planes. The high part is always finite, so an infinity or a NaN is in the
// low part alone, and meets only the other operand's high part.
void put_split(bool is_b, uint row, int down, uint depth, uvec4 first, uvec4 second) {
  uvec4 high, low;
  UNROLLED(i, 4) {
    uvec4 source = i < 2 ? first : second;
    vec2 values = uintBitsToFloat(i % 2 == 0 ? source.xy : source.zw);
    uvec2 rounded = floatBitsToUint(clamp(values, -LARGEST, LARGEST)) + 0x8000u & 0xFFFF0000u;
    high[i] = upper_halves(rounded);
    low[i] = upper_halves(floatBitsToUint((values - uintBitsToFloat(rounded)) * NUDGE));
  }
  put(is_b, row, down, depth, is_b ? low : high);
  put(is_b, row, down, depth + TILE_K, is_b ? high : low);
}
