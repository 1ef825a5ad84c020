// A function for each operation of ops/pointwise/bytecode.py, named `op_` and the operation's name. Generated code
// calls them. A value is an fp32, or a 64-bit integer as a uvec2.
#include "include/convert.glsl"
#include "include/fault.glsl"
#include "pointwise/distributions.glsl"
#include "pointwise/exact.glsl"
#include "pointwise/exponential.glsl"
#include "pointwise/integer.glsl"
#include "pointwise/trigonometric.glsl"

// `precise` stops the driver fusing steps, so that they round as separate launches would.
float exact_add(float a, float b) { precise float r = a + b; return r; }
float exact_sub(float a, float b) { precise float r = a - b; return r; }
float exact_mul_add(float a, float b, float c) { precise float r = fma(a, b, c); return r; }

float choose_or_nan(bool second, float a, float b) { bool lost = is_nan(b); return second || lost ? b : a; }
float larger(float a, float b) { return choose_or_nan(a < b, a, b); }
float smaller(float a, float b) { return choose_or_nan(a > b, a, b); }
float sum_of(vec2 x) { return x.x + x.y; }
float quotient_of(vec2 x) { return divide(x.x, x.y); }
float accurate_exp(float x) { return exponentials(vec2(x, 0.0)).x; }
float gated(float value, float e) { return value * (1.0 / (1.0 + e)); }
float minus_cubic(float x) { return -x * (1.59576912 + 0.0713548163 * x * x); }
uvec2 truth(bool holds) { return uvec2(holds ? 1 : 0, 0); }

float log_of_one_plus(float a) {
  precise float of = 1.0 + a, lost = a - (of - 1.0);
  vec2 x = logarithm(of);
  if (is_finite(x.x)) x.y += lost / of;
  return of == 1.0 ? a : x.x + x.y;
}

float hyperbolic_tangent(float a) {
  float e = exponentials(vec2(-2.0 * abs(a), 0.0)).y;
  return with_sign(e / (e + 2.0), a);
}

uvec4 checked_division(uvec2 a, uvec2 b, bool floored, Address fault) {
  if (b == uvec2(0)) report_zero_division(fault);
  return divide64(a, b, floored);
}

// Each entry has the result's type, the name, the parameters and the value. A `rough_` form uses GLSL's exp, which is
// good enough for a 16-bit result. A `loose_` form leaves the rounding to the driver, or makes -0 into 0, which lets a
// ReLU be one instruction.
#define EACH_OPERATION(DO)                                                                                   \
  DO(float, add, FLOAT_AB, exact_add(a, b))                                                                  \
  DO(float, sub, FLOAT_AB, exact_sub(a, b))                                                                  \
  DO(float, mul, FLOAT_AB, rounded_product(a, b))                                                            \
  DO(float, div, FLOAT_AB, divide(a, b))                                                                     \
  DO(float, mul_add, FLOAT_ABC, exact_mul_add(a, b, c))                                                      \
  DO(float, loose_add, FLOAT_AB, a + b)                                                                      \
  DO(float, loose_sub, FLOAT_AB, a - b)                                                                      \
  DO(float, loose_mul, FLOAT_AB, a * b)                                                                      \
  DO(float, loose_div, FLOAT_AB, a / b)                                                                      \
  DO(float, loose_mul_add, FLOAT_ABC, a * b + c)                                                             \
  DO(float, neg, FLOAT_A, flipped(a, true))                                                                  \
  DO(float, abs, FLOAT_A, with_sign(a, 0.0))                                                                 \
  DO(float, copysign, FLOAT_AB, with_sign(a, b))                                                             \
  DO(float, maximum, FLOAT_AB, larger(a, b))                                                                 \
  DO(float, minimum, FLOAT_AB, smaller(a, b))                                                                \
  DO(float, relu, FLOAT_A, a < 0.0 ? 0.0 : a)                                                                \
  DO(float, relu6, FLOAT_A, a < 0.0 ? 0.0 : a > 6.0 ? 6.0 : a)                                               \
  DO(float, loose_relu, FLOAT_A, a <= 0.0 ? 0.0 : a)                                                         \
  DO(float, loose_relu6, FLOAT_A, a <= 0.0 ? 0.0 : a > 6.0 ? 6.0 : a)                                        \
  DO(float, clamp, FLOAT_ABC, smaller(larger(a, b), c))                                                      \
  DO(float, floor, FLOAT_A, keep_nan(a, floor(a)))                                                           \
  DO(float, ceil, FLOAT_A, keep_nan(a, ceil(a)))                                                             \
  DO(float, round, FLOAT_A, keep_nan(a, roundEven(a)))                                                       \
  DO(float, trunc, FLOAT_A, keep_nan(a, trunc(a)))                                                           \
  DO(float, sqrt, FLOAT_A, square_root(a))                                                                   \
  DO(float, rsqrt, FLOAT_A, a < 0.0 ? NOT_A_NUMBER : keep_nan(a, inversesqrt(a)))                            \
  DO(float, erf, FLOAT_A, error_function(a))                                                                 \
  DO(float, fmod, FLOAT_AB, truncated_remainder(a, b))                                                       \
  DO(float, remainder, FLOAT_AB, floored_division(a, b, truncated_remainder(a, b)).y)                        \
  DO(float, floor_divide, FLOAT_AB, floored_division(a, b, truncated_remainder(a, b)).x)                     \
  DO(float, log, FLOAT_A, sum_of(logarithm(a)))                                                              \
  DO(float, log2, FLOAT_A, sum_of(times(logarithm(a), vec2(1.44269502, 1.92596303e-8))))                     \
  DO(float, log10, FLOAT_A, sum_of(times(logarithm(a), vec2(0.434294492, -1.01030499e-8))))                  \
  DO(float, log1p, FLOAT_A, log_of_one_plus(a))                                                              \
  DO(float, pow, FLOAT_AB, signed_power(a, b, exponentials(times(logarithm(abs(a)), vec2(b, 0.0))).x))       \
  DO(float, exp, FLOAT_A, accurate_exp(a))                                                                   \
  DO(float, exp2, FLOAT_A, exponentials(times(vec2(a, 0.0), vec2(0.693147182, -1.90465421e-9))).x)           \
  DO(float, expm1, FLOAT_A, exponentials(vec2(a, 0.0)).y)                                                    \
  DO(float, tanh, FLOAT_A, hyperbolic_tangent(a))                                                            \
  DO(float, gate, FLOAT_AB, gated(b, accurate_exp(-a)))                                                      \
  DO(float, cubic_gate, FLOAT_AB, gated(b, accurate_exp(minus_cubic(a))))                                    \
  DO(float, normal_gate, FLOAT_AB, rounded_product(b, normal_cdf(a)))                                        \
  DO(float, hard_gate, FLOAT_AB,                                                                             \
     rounded_product(b, rounded_product(bounded(exact_add(a, 3.0), 0.0, 6.0), 1.0 / 6)))                     \
  DO(float, loose_hard_gate, FLOAT_AB, b * (bounded(a + 3.0, 0.0, 6.0) * (1.0 / 6)))                         \
  DO(float, loose_normal_gate, FLOAT_AB, b * quick_normal_cdf(a))                                            \
  DO(float, rough_exp, FLOAT_A, keep_nan(a, exp(a)))                                                         \
  DO(float, rough_gate, FLOAT_AB, gated(b, keep_nan(a, exp(-a))))                                            \
  DO(float, rough_cubic_gate, FLOAT_AB, gated(b, keep_nan(a, exp(minus_cubic(a)))))                          \
  DO(float, sin, FLOAT_A, sine_and_cosine(a).x)                                                              \
  DO(float, cos, FLOAT_A, sine_and_cosine(a).y)                                                              \
  DO(float, tan, FLOAT_A, quotient_of(sine_and_cosine(a)))                                                   \
  DO(float, atan2, FLOAT_AB, angle(a, b, quotient_of(abs(abs(a) > abs(b) ? vec2(b, a) : vec2(a, b)))))       \
  DO(uvec2, eq, FLOAT_AB, truth(a == b))                                                                     \
  DO(uvec2, ne, FLOAT_AB, truth(a != b))                                                                     \
  DO(uvec2, lt, FLOAT_AB, truth(a < b))                                                                      \
  DO(uvec2, le, FLOAT_AB, truth(a <= b))                                                                     \
  DO(uvec2, signbit, FLOAT_A, truth(has_sign(a)))                                                            \
  DO(uvec2, to_integer, FLOAT_A, float_to_integer(a))                                                        \
  DO(float, to_float, INTEGER_A, is_short(a) ? float(int(a.x)) : integer_to_float(a, true))                  \
  DO(float, where, CHOICE_OF_FLOATS, a.x != 0u ? b : c)                                                      \
  DO(uvec2, int_where, INTEGER_ABC, a.x != 0u ? b : c)                                                       \
  DO(uvec2, int_add, INTEGER_AB, add64(a, b))                                                                \
  DO(uvec2, int_sub, INTEGER_AB, add64(a, negate64(b)))                                                      \
  DO(uvec2, int_mul, INTEGER_AB, multiply64(a, b))                                                           \
  DO(uvec2, int_maximum, INTEGER_AB, below(a, b) ? b : a)                                                    \
  DO(uvec2, int_minimum, INTEGER_AB, below(a, b) ? a : b)                                                    \
  DO(uvec2, int_pow, INTEGER_AB, power64(a, b))                                                              \
  DO(uvec2, int_eq, INTEGER_AB, truth(a == b))                                                               \
  DO(uvec2, int_ne, INTEGER_AB, truth(a != b))                                                               \
  DO(uvec2, int_lt, INTEGER_AB, truth(below(a, b)))                                                          \
  DO(uvec2, int_le, INTEGER_AB, truth(!below(b, a)))                                                         \
  DO(uvec2, int_bitwise_and, INTEGER_AB, a & b)                                                              \
  DO(uvec2, int_bitwise_or, INTEGER_AB, a | b)                                                               \
  DO(uvec2, int_bitwise_xor, INTEGER_AB, a ^ b)                                                              \
  DO(uvec2, int_bitwise_left_shift, INTEGER_AB, shift_left(a, b))                                            \
  DO(uvec2, int_bitwise_right_shift, INTEGER_AB, shift_right(a, b))                                          \
  DO(uvec2, int_fmod, DIVISION, checked_division(a, b, false, fault).zw)                                     \
  DO(uvec2, int_trunc_divide, DIVISION, checked_division(a, b, false, fault).xy)                             \
  DO(uvec2, int_remainder, DIVISION, checked_division(a, b, true, fault).zw)                                 \
  DO(uvec2, int_floor_divide, DIVISION, checked_division(a, b, true, fault).xy)

#define FLOAT_A(P) P(float, a)
#define FLOAT_AB(P) P(float, a), P(float, b)
#define FLOAT_ABC(P) P(float, a), P(float, b), P(float, c)
#define INTEGER_A(P) P(uvec2, a)
#define INTEGER_AB(P) P(uvec2, a), P(uvec2, b)
#define INTEGER_ABC(P) P(uvec2, a), P(uvec2, b), P(uvec2, c)
#define CHOICE_OF_FLOATS(P) P(uvec2, a), P(float, b), P(float, c)
#define DIVISION(P) P(uvec2, a), P(uvec2, b), P(Address, fault)

#define AS_PARAMETER(type, name) const type name
#define DEFINE_OPERATION(type, name, PARAMETERS, value) type op_##name(PARAMETERS(AS_PARAMETER)) { return value; }
EACH_OPERATION(DEFINE_OPERATION)

// Calls every operation, since the GLSL compiler drops a function that nothing calls.
void keep_operations() {
#define AS_ZERO(type, name) type(0)
#define CALL_OPERATION(type, name, PARAMETERS, value) op_##name(PARAMETERS(AS_ZERO));
  EACH_OPERATION(CALL_OPERATION)
}
