// Checks dense rows of probabilities, given the greatest of each, and turns them into what samples are chosen by.
// Without REPLACEMENT that is the probability divided by its noise. With it, it is an int64 below 2^38 in proportion to
// the probability, because running sums of integers are exact, and so never step at a probability of 0.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"
#include "include/fault.glsl"
#include "pointwise/exact.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const bool REPLACEMENT = false;

layout(push_constant) uniform Arguments {
  Source source, greatest, noise;
  Target target, fault;
  Divisor length;
  uint count;
};

const int SIZE = SIZE_OF(TYPE);
const int BAD_DISTRIBUTION = -3;  // the size by which runtime/faults.py recognises this fault

float element(Address tensor, uint index) { return unpack(load(advance(tensor, int(index), SIZE), SIZE), 0, TYPE); }

void main() {
  uint item = item_index(), row = item;
  if (item >= count) return;
  split(row, length);
  float p = element(Address(source), item);
  uint size = floatBitsToUint(p) & ~SIGN, most = floatBitsToUint(element(Address(greatest), row)) & ~SIGN;
  if (!is_finite(p) || (has_sign(p) && size != 0u) || most == 0u) {
    report_index(Address(fault), uvec2(0), BAD_DISTRIBUTION);
  }
  if (REPLACEMENT) {
    uint significand = size < 0x800000u ? size << 1 : size & 0x7FFFFFu | 0x800000u;
    int shift = clamp(14 + int(size >> 23) - int(most >> 23), -31, 14);
    uvec2 weight = wide_product(significand >> max(-shift, 0), 1u << max(shift, 0));
    store(advance(Address(target), int(item), 8), 8, uvec4(weight, 0, 0));
  } else {
    float quotient = divide(p, element(Address(noise), item));
    store(advance(Address(target), int(item), SIZE), SIZE, narrow_float(quotient, TYPE));
  }
}
