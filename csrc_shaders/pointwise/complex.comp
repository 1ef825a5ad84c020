// One operation on complex64 numbers. Each of its operands is a strided tensor, complex or real, or else `number`.
// An invocation computes ITEMS elements that are a workgroup apart, so accesses are coalesced at any alignment.
#version 460
#include "include/common.glsl"
#include "pointwise/distributions.glsl"
#include "include/convert.glsl"
#include "include/slices.glsl"
#include "pointwise/exact.glsl"
#include "pointwise/exponential.glsl"
#include "pointwise/trigonometric.glsl"

// Numbered as in ops/pointwise/complex.py.
const int CONJ = 0, NEG = 1, EXP = 2, ADD = 3, MUL = 4, DIV = 5, COMPLEX = 6, POLAR = 7;
const int ABS = 8, ANGLE = 9, EQ = 10, NE = 11;  // these have real results
const int NUMBER = 0, COMPLEX64 = FLOAT + 8;  // an operand's type, besides those of types.glsl
const int ITEMS = 2;

layout(constant_id = 1) const int OPERATION = CONJ;
layout(constant_id = 2) const int A_TYPE = COMPLEX64;
layout(constant_id = 3) const int B_TYPE = NUMBER;
layout(constant_id = 4) const int RANK = 1;
layout(constant_id = 5) const bool IMAGINARY_ALPHA = false;  // whether `alpha`, by which ADD multiplies b, is not real

layout(push_constant) uniform Arguments {
  Source a, b;
  Target target;
  Divisor sizes[3];
  int strides[12];  // in the target and the two operands, for each dimension
  uint count;
  float number_real, number_imag, alpha_real, alpha_imag;
};

ivec3 locate(uint item) {
  ivec3 offsets = slice_start(item);
  UNROLLED(dim, RANK) {
    int position = dim == RANK - 1 ? int(item) : split(item, sizes[dim % 3]);
    offsets += position * ivec3(strides[3 * dim], strides[3 * dim + 1], strides[3 * dim + 2]);
  }
  return offsets;
}

vec2 fetch(Address source, int offset, const int type) {
  if (type == NUMBER) return vec2(number_real, number_imag);
  uvec4 item = load(advance(source, offset, SIZE_OF(type)), SIZE_OF(type));
  return uintBitsToFloat(type == COMPLEX64 ? item.xy : uvec2(convert(item, type, FLOAT32).x, 0));
}

// No product is fused, so z times its conjugate is exactly real.
vec2 product(vec2 x, vec2 y) {
  return vec2(rounded_product(x.x, y.x) - rounded_product(x.y, y.y),
              rounded_product(x.x, y.y) + rounded_product(x.y, y.x));
}

// Smith's method, which never squares the divisor.
vec2 quotient(vec2 x, vec2 y) {
  if (abs(y.x) < abs(y.y)) {
    x = vec2(x.y, -x.x);
    y = vec2(y.y, -y.x);
  }
  bool by_zero = y == vec2(0);
  float ratio = by_zero ? 0.0 : divide(y.y, y.x), size = by_zero ? 0.0 : y.x + y.y * ratio;
  if (!by_zero) x += vec2(x.y, -x.x) * ratio;
  return vec2(divide(x.x, size), divide(x.y, size));
}

// C's hypot. A power of two keeps the squares within range.
float magnitude(vec2 x) {
  uvec2 bits = floatBitsToUint(x) & ~SIGN;
  int exponent = clamp(int(max(bits.x, bits.y) >> 23), 1, 253);
  precise vec2 near_1 = x * intBitsToFloat(254 - exponent << 23);
  float size = square_root(near_1.x * near_1.x + near_1.y * near_1.y) * intBitsToFloat(exponent << 23);
  return bits.x == 0x7F800000u || bits.y == 0x7F800000u ? INFINITY : size;
}

// Multiplies by the root of e^x twice, since e^x itself may overflow where the result does not.
vec2 exponential(vec2 x) {
  bool large = x.x > 88.0;
  float factor = exponentials(vec2(large ? 0.5 * x.x : x.x, 0)).x;
  precise vec2 result = sine_and_cosine(x.y).yx * factor * (large ? factor : 1.0);
  return vec2(result.x, x.y == 0.0 ? x.y : result.y);
}

vec2 operate(vec2 x, vec2 y) {
  if (OPERATION == CONJ) return vec2(x.x, flipped(x.y, true));
  if (OPERATION == NEG) return vec2(flipped(x.x, true), flipped(x.y, true));
  if (OPERATION == EXP) return exponential(x);
  if (OPERATION == ADD) return x + (IMAGINARY_ALPHA ? product(y, vec2(alpha_real, alpha_imag)) : y * alpha_real);
  if (OPERATION == MUL) return product(x, y);
  if (OPERATION == DIV) return quotient(x, y);
  if (OPERATION == COMPLEX) return vec2(x.x, y.x);
  if (OPERATION == POLAR) return sine_and_cosine(y.x).yx * x.x;
  if (OPERATION == ABS) return vec2(magnitude(x), 0);
  if (OPERATION == ANGLE) return vec2(angle(x.y, x.x, divide(min(abs(x.x), abs(x.y)), max(abs(x.x), abs(x.y)))), 0);
  return vec2((x.x == y.x && x.y == y.y) == (OPERATION == EQ), 0);
}

void main() {
  const int size = OPERATION >= EQ ? 1 : OPERATION >= ABS ? 4 : 8;
  uint first = group_index() * (THREADS * ITEMS) + gl_LocalInvocationID.x;
  int to[ITEMS];
  vec2 x[ITEMS], y[ITEMS];
  UNROLLED(i, ITEMS) {
    ivec3 at = locate(min(first + i * THREADS, count - 1u));
    to[i] = at.x;
    x[i] = fetch(Address(a), at.y, A_TYPE);
    y[i] = fetch(Address(b), at.z, B_TYPE);
  }
  UNROLLED(i, ITEMS) if (first + i * THREADS < count) {
    vec2 value = operate(x[i], y[i]);
    store(advance(Address(target), to[i], size), size, uvec4(size == 1 ? uvec2(value) : floatBitsToUint(value), 0, 0));
  }
}
