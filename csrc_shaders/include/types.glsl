// Element types, which specialization constants select, and conversion between floating types and fp32.

// A type code is a kind plus a size in bytes; plan/operand.py has the same table.
const int FLOAT = 0x000, BRAIN = 0x100, SIGNED = 0x200, UNSIGNED = 0x300, BOOL = 0x400;
const int FLOAT32 = FLOAT + 4, FLOAT16 = FLOAT + 2, BFLOAT16 = BRAIN + 2;
#define SIZE_OF(type) ((type) & 0xFF)
#define KIND_OF(type) ((type) & 0xF00)
#define IS_FLOATING(type) ((type) < SIGNED)

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NOT_A_NUMBER uintBitsToFloat(0x7FC00000u)

// Tests the bits, since a driver may assume that no float is NaN.
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) > 0x7F800000u; }

// Wraps `result`, a built-in function of `x`, wherever a NaN has no other way to the output. Vulkan lets such functions
// lose NaN, and SwiftShader's exp does. Only the portable build pays for the test. If a device that runs the full build
// needs it, `vkops check` fails and names the features to disable.
#if PORTABLE
float keep_nan(float x, float result) { return is_nan(x) ? x : result; }
#else
#define keep_nan(x, result) (result)
#endif

// Returns a * b, which the driver may not fuse with an addition. MoltenVK turns a `precise` product of two scalars into
// an unoptimised call of fma(a, b, 0), which also loses the sign of a zero. It leaves a vector times a scalar alone.
float rounded_product(float a, float b) {
  precise vec2 product = vec2(a) * b;
  return product.x;
}

// Shifts right, rounding to nearest even.
uint shift_to_even(uint bits, int by) { return bits + (1u << by - 1) - 1u + (bits >> by & 1u) >> by; }

uint round_to_bfloat16(float x) { return is_nan(x) ? 0x7FC0u : shift_to_even(floatBitsToUint(x), 16); }

// Rounds to fp16 as PyTorch does. Vulkan allows packHalf2x16 to round towards zero and to flush small values.
uint round_to_float16(float x) {
  uint size = floatBitsToUint(x) & 0x7FFFFFFFu;
  uint normal = min(shift_to_even(size - 0x38000000u, 13), 0x7C00u);
  uint small = shift_to_even(size & 0x7FFFFFu | 0x800000u, clamp(126 - int(size >> 23), 14, 25));
  return floatBitsToUint(x) >> 16 & 0x8000u | (is_nan(x) ? 0x7E00u : size < 0x38800000u ? small : normal);
}

// Rounds two values to a 16-bit floating type, and packs them into one word.
uint pack_pair(float low, float high, int type) {
  if (type == BFLOAT16) return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
#if PORTABLE
  return round_to_float16(low) | round_to_float16(high) << 16;
#else
  return packFloat2x16(f16vec2(low, high));
#endif
}

// Returns element `lane` of a loaded vector as fp32.
float unpack(uvec4 bits, int lane, int type) {
  if (type == FLOAT32) return uintBitsToFloat(bits[lane & 3]);
  uint word = bits[lane / 2 & 3];
  if (type == BFLOAT16) return uintBitsToFloat(lane % 2 == 0 ? word << 16 : word & 0xFFFF0000u);
#if PORTABLE
  return unpackHalf2x16(word)[lane & 1];
#else
  return float(unpackFloat2x16(word)[lane & 1]);
#endif
}

// Returns elements 4 * part to 4 * part + 3 of a loaded vector as fp32.
vec4 unpack4(uvec4 bits, int part, int type) {
  vec4 values;
  UNROLLED(i, 4) values[i] = unpack(bits, 4 * part + i, type);
  return values;
}

// Rounds and packs a vector for storing. `more` holds elements 4 to 7, which fit only for 16-bit types.
uvec4 pack(vec4 values, vec4 more, int type) {
  if (type == FLOAT32) return floatBitsToUint(values);
  return uvec4(pack_pair(values.x, values.y, type), pack_pair(values.z, values.w, type),
               pack_pair(more.x, more.y, type), pack_pair(more.z, more.w, type));
}
