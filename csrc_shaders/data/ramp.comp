// Writes evenly spaced values to a contiguous vector, one per invocation. They are computed in 64-bit fixed point, in
// units of 2^exponent. Values before `middle` count up from `first` and the rest down from `last`, so both ends are
// exact.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;

layout(push_constant) uniform Arguments {
  Target target;
  uvec2 first, last, step;
  uint count, middle;
  int exponent;
  float noise;  // a value of fewer units than this is only the step's rounding error, and becomes zero
};

uvec2 steps(uint n) { return multiply64(step, uvec2(n, 0)); }

void main() {
  uint i = item_index();
  if (i >= count) return;
  uvec2 value = i < middle ? add64(first, steps(i)) : add64(last, negate64(steps(count - 1u - i)));
  uvec4 item;
  if (IS_FLOATING(TYPE)) {
    float units = integer_to_float(value, true);
    item = narrow_float(abs(units) < noise ? 0.0 : intBitsToFloat(floatBitsToInt(units) + (exponent << 23)), TYPE);
  } else {
    item = narrow_integer(value, TYPE);
  }
  store(advance(Address(target), int(i), SIZE_OF(TYPE)), SIZE_OF(TYPE), item);
}
