// The operations of the pointwise bytecode, numbered as in ops/pointwise/bytecode.py. A value is a 64-bit integer, or
// has an fp32 in its low half.
// Operations that need the same long function share one call to it, because drivers inline every call before they
// remove the cases that a pipeline does not use.
#include "include/activation.glsl"
#include "include/convert.glsl"
#include "include/fault.glsl"
#include "pointwise/exact.glsl"
#include "pointwise/exponential.glsl"
#include "pointwise/integer.glsl"
#include "pointwise/trigonometric.glsl"

const int ADD = 0, SUB = 1, MUL = 2, MUL_ADD = 3, NEG = 4, ABS = 5, COPYSIGN = 6, MAXIMUM = 7, MINIMUM = 8, CLAMP = 9,
          FLOOR = 10, CEIL = 11, ROUND = 12, TRUNC = 13, SQRT = 14, RSQRT = 15, ERF = 16, NORMAL_GATE = 17,
          HARD_GATE = 18;
const int FMOD = 19, REMAINDER = 20, FLOOR_DIVIDE = 21;
const int LOG = 22, LOG2 = 23, LOG10 = 24, LOG1P = 25, POW = 26, EXP = 27, EXP2 = 28, EXPM1 = 29, TANH = 30,
          GATE = 31, CUBIC_GATE = 32;
const int SIN = 33, COS = 34, TAN = 35, DIV = 36, ATAN2 = 37;
const int EQ = 38, NE = 39, LT = 40, LE = 41, SIGNBIT = 42, TO_INTEGER = 43, TO_FLOAT = 44, COPY = 45, WHERE = 46,
          INT_ADD = 47, INT_SUB = 48, INT_MUL = 49, INT_MAXIMUM = 50, INT_MINIMUM = 51, INT_POW = 52, INT_EQ = 53,
          INT_NE = 54, INT_LT = 55, INT_LE = 56, AND = 57, OR = 58, XOR = 59, LEFT = 60, RIGHT = 61;
const int INT_FMOD = 62, INT_TRUNC_DIVIDE = 63, INT_REMAINDER = 64, INT_FLOOR_DIVIDE = 65;

// Computes LOG to CUBIC_GATE. `rough` means that the result will be rounded to 16 bits, so GLSL's exp is good enough.
float exponential_operation(const int operation, const bool rough, float a, float b) {
  precise float of = operation == LOG1P ? 1.0 + a : operation == POW ? abs(a) : a, lost = a - (of - 1.0);
  vec2 x = operation <= POW ? logarithm(of) : vec2(a, 0.0);
  if (operation == LOG2 || operation == LOG10 || operation == POW || operation == EXP2) {
    x = times(x, operation == LOG2    ? vec2(1.44269502, 1.92596303e-8)
                 : operation == LOG10 ? vec2(0.434294492, -1.01030499e-8)
                 : operation == EXP2  ? vec2(0.693147182, -1.90465421e-9) : vec2(b, 0.0));
  }
  if (operation == LOG1P && is_finite(x.x)) x.y += lost / of;
  if (operation < POW) return operation == LOG1P && of == 1.0 ? a : x.x + x.y;
  if (operation == GATE) x.x = -a;
  if (operation == CUBIC_GATE) x.x = -a * (1.59576912 + 0.0713548163 * a * a);
  if (operation == TANH) x.x = -2.0 * abs(a);
  vec2 e = rough && (operation == EXP || operation >= GATE) ? vec2(keep_nan(a, exp(x.x))) : exponentials(x);
  return operation == POW    ? signed_power(a, b, e.x)
         : operation == TANH ? with_sign(e.y / (e.y + 2.0), a)
         : operation >= GATE ? b * (1.0 / (1.0 + e.x)) : operation == EXPM1 ? e.y : e.x;
}

// Computes SIN to ATAN2, which share a division.
float quotient_operation(const int operation, float a, float b) {
  vec2 pair = operation <= TAN     ? sine_and_cosine(a)
              : operation == DIV   ? vec2(a, b)
              : abs(a) > abs(b)    ? abs(vec2(b, a)) : abs(vec2(a, b));
  float ratio = divide(pair.x, pair.y);
  return operation == SIN ? pair.x : operation == COS ? pair.y : operation == ATAN2 ? angle(a, b, ratio) : ratio;
}

float float_operation(const int operation, const bool rough, float a, float b, float c) {
  precise float r;  // stops the driver fusing steps, so that they round as separate launches would
  if (operation >= SIN) r = quotient_operation(operation, a, b);
  else if (operation >= LOG) r = exponential_operation(operation, rough, a, b);
  else if (operation >= FMOD) {
    r = truncated_remainder(a, b);
    if (operation != FMOD) r = floored_division(a, b, r)[operation == REMAINDER ? 1 : 0];
  } else switch (operation) {
    case ADD: r = a + b; break;
    case SUB: r = a - b; break;
    case MUL: r = rounded_product(a, b); break;
    case MUL_ADD: r = fma(a, b, c); break;
    case NEG: r = flipped(a, true); break;
    case ABS: r = with_sign(a, 0.0); break;
    case COPYSIGN: r = with_sign(a, b); break;
    case MAXIMUM: r = a < b || is_nan(b) ? b : a; break;
    case MINIMUM: r = a > b || is_nan(b) ? b : a; break;
    case CLAMP: r = a < b || is_nan(b) ? b : a; r = r > c || is_nan(c) ? c : r; break;
    case FLOOR: r = keep_nan(a, floor(a)); break;
    case CEIL: r = keep_nan(a, ceil(a)); break;
    case ROUND: r = keep_nan(a, roundEven(a)); break;
    case TRUNC: r = keep_nan(a, trunc(a)); break;
    case SQRT: r = square_root(a); break;
    case RSQRT: r = a < 0.0 ? NOT_A_NUMBER : keep_nan(a, inversesqrt(a)); break;
    case ERF: r = error_function(a); break;
    case NORMAL_GATE: r = rounded_product(b, normal_cdf(a)); break;
    default: r = rounded_product(b, rounded_product(bounded(a + 3.0, 0.0, 6.0), 1.0 / 6));
  }
  return r;
}

// Applies any operation to up to three values.
uvec2 operate(const int operation, const bool rough, const uvec2 a, const uvec2 b, const uvec2 c, const Address fault) {
  const float x = uintBitsToFloat(a.x), y = uintBitsToFloat(b.x);
  uvec2 r = uvec2(0);
  if (operation < EQ) r.x = floatBitsToUint(float_operation(operation, rough, x, y, uintBitsToFloat(c.x)));
  else if (operation >= INT_FMOD) {
    if (b == uvec2(0)) report_zero_division(fault);
    uvec4 both = divide64(a, b, operation >= INT_REMAINDER);
    r = operation == INT_FMOD || operation == INT_REMAINDER ? both.zw : both.xy;
  } else switch (operation) {
    case EQ: r.x = uint(x == y); break;
    case NE: r.x = uint(x != y); break;
    case LT: r.x = uint(x < y); break;
    case LE: r.x = uint(x <= y); break;
    case SIGNBIT: r.x = a.x >> 31; break;
    case TO_INTEGER: r = float_to_integer(x); break;
    case TO_FLOAT: r.x = floatBitsToUint(is_short(a) ? float(int(a.x)) : integer_to_float(a, true)); break;
    case COPY: r = a; break;
    case WHERE: r = a.x != 0u ? b : c; break;
    case INT_ADD: r = add64(a, b); break;
    case INT_SUB: r = add64(a, negate64(b)); break;
    case INT_MUL: r = multiply64(a, b); break;
    case INT_MAXIMUM: case INT_MINIMUM: r = below(a, b) == (operation == INT_MAXIMUM) ? b : a; break;
    case INT_POW: r = power64(a, b); break;
    case INT_EQ: case INT_NE: r.x = uint(a == b == (operation == INT_EQ)); break;
    case INT_LT: case INT_LE: r.x = uint(below(a, b) || operation == INT_LE && a == b); break;
    case AND: r = a & b; break;
    case OR: r = a | b; break;
    case XOR: r = a ^ b; break;
    case LEFT: r = shift_left(a, b); break;
    default: r = shift_right(a, b);
  }
  return r;
}
