// What the shaders that add through indices share: sums, and adding `alpha` times a sum to an element of the target.
#include "include/convert.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;

const int SIZE = SIZE_OF(TYPE);
const bool INTEGER = !IS_FLOATING(TYPE);

// A sum is the bits of an fp32 in x, or a 64-bit integer.
#define Sum uvec2

Sum add(Sum a, Sum b) {
  return INTEGER ? add64(a, b) : Sum(floatBitsToUint(uintBitsToFloat(a.x) + uintBitsToFloat(b.x)), 0);
}

// Returns element `lane` of a loaded vector as a sum.
Sum term(uvec4 bits, int lane) {
  if (INTEGER) return widen_integer(item_of(bits, lane, SIZE), TYPE);
  return Sum(floatBitsToUint(unpack(bits, lane, TYPE)), 0);
}

// Returns the element `old` + `alpha` * `sum`. `alpha` is an fp32, or an integer of the elements' type.
uvec4 updated(Sum old, Sum sum, uvec2 alpha) {
  if (INTEGER) return narrow_integer(add64(old, multiply64(term(uvec4(alpha, 0, 0), 0), sum)), TYPE);
  float value = uintBitsToFloat(old.x) + uintBitsToFloat(alpha.x) * uintBitsToFloat(sum.x);
  return TYPE == FLOAT16 ? uvec4(pack_pair(value, 0.0, TYPE), 0, 0, 0) : narrow_float(value, TYPE);
}
