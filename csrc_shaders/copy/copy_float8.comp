// Strided copy, with a cast from or to an 8-bit float. It goes through the bits of an fp32, which holds each exactly.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"

// The type codes of ops/copy/float8.py. The FNUZ types have no infinity, and their NaN takes the place of -0. E8M0 is
// an exponent alone.
const int E4M3FN = 0x501, E5M2 = 0x601, E4M3FNUZ = 0x701, E5M2FNUZ = 0x801, E8M0 = 0x901;

layout(constant_id = 7) const int TOO_LARGE = 0;  // the 8-bit target's bits for a positive value beyond its range

bool is_fnuz(const int type) { return type == E4M3FNUZ || type == E5M2FNUZ; }
int fraction_bits(const int type) { return type == E4M3FN || type == E4M3FNUZ ? 3 : 2; }
int bias(const int type) { return (fraction_bits(type) == 3 ? 7 : 15) + (is_fnuz(type) ? 1 : 0); }

uint decode(uint bits, const int type) {
  if (type == E8M0) return bits == 0u ? 0x400000u : bits == 0xFFu ? 0x7FC00000u : bits << 23;
  uint size = bits & 0x7Fu;
  // Read as if it were normal, a subnormal is halfway between its value and the least normal number.
  float normal = uintBitsToFloat((size << 23 - fraction_bits(type)) + uint(127 - bias(type) << 23));
  uint value = floatBitsToUint(min(normal, 2.0 * normal - intBitsToFloat(128 - bias(type) << 23)));
  if (type == E5M2 && size == 0x7Cu) value = 0x7F800000u;
  if (is_fnuz(type) ? bits == 0x80u : size > (type == E5M2 ? 0x7Cu : 0x7Eu)) value = 0x7FC00000u;
  return value | (bits & 0x80u) << 24;
}

// Rounds to nearest even. E8M0 drops the sign, and rounds its ties up, except the one above its least value.
uint encode(uint bits, const int type) {
  uint size = bits & 0x7FFFFFFFu;
  if (type == E8M0) return min(size + (size < 0x800000u ? 0x3FFFFFu : 0x400000u) >> 23, 0xFFu);
  int dropped = 23 - fraction_bits(type), below = 128 - bias(type) - int(size >> 23);
  uint unrounded = below > 0 ? size & 0x7FFFFFu | 0x800000u : size - uint(127 - bias(type) << 23);
  uint code = shift_to_even(unrounded, clamp(dropped + below, dropped, 25));
  if (code > (is_fnuz(type) ? 0x7Fu : type == E5M2 ? 0x7Bu : 0x7Eu)) code = TOO_LARGE;
  if (size > 0x7F800000u) code = is_fnuz(type) ? 0x80u : 0x7Fu;
  return is_fnuz(type) && code == 0u ? 0u : code | bits >> 24 & 0x80u;
}

uvec4 convert_float8(uvec4 item, const int from, const int to) {
  if (from == E5M2 && to == FLOAT16) return item << 8;
  uint bits = from >= E4M3FN ? decode(item.x, from) : convert(item, from, FLOAT32).x;
  if (to >= E4M3FN) return uvec4(encode(bits, to), 0, 0, 0);
  if (to == BFLOAT16) return uvec4(bits >> 16, 0, 0, 0);
  // These values are all normal in fp16, so the device's own conversion cannot flush them.
  if (to == FLOAT16 && fraction_bits(from) == 3) return uvec4(pack_pair(uintBitsToFloat(bits), 0.0, to), 0, 0, 0);
  return convert(uvec4(bits, 0, 0, 0), FLOAT32, to);
}

#define CAST convert_float8
#include "copy/copy.glsl"
