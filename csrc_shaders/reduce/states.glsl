// The states (partial results) of the reductions, numbered as in ops/reduce/passes.py, and how two of them combine.
//   SUM, POWERS, PRODUCT  an fp32, or a 64-bit integer
//   NONZEROS, ZEROS       a count
//   EXTREME               a key that orders as a signed integer, twice the index, and a 64-bit key's low word
//   EXPONENTIALS          the greatest term, and the sum of exp(term - greatest)
//   MOMENTS               as in moments.glsl
#include "reduce/moments.glsl"

#define State uvec4
const int SUM = 0, POWERS = 1, PRODUCT = 2, NONZEROS = 3, ZEROS = 4, EXTREME = 5, EXPONENTIALS = 6, MOMENTS = 7;

layout(constant_id = 10) const int STATE = SUM;
layout(constant_id = 11) const bool INDEXED = false;

const bool INTEGER = !IS_FLOATING(FROM), LONG_KEY = SIZE_OF(FROM) == 8;
const int KEY_WORDS = LONG_KEY ? 3 : INDEXED ? 2 : 1, NUMBER_WORDS = INTEGER ? 2 : 1;
const int WORDS = STATE == MOMENTS ? 4 : STATE == EXPONENTIALS ? 2 : STATE == EXTREME ? KEY_WORDS
                : STATE == PRODUCT || STATE == SUM ? NUMBER_WORDS : 1;

State of_floats(float x, float y) { return floatBitsToUint(vec4(x, y, 0, 0)); }

// The identity of `combine`.
State nothing() {
  if (STATE == PRODUCT) return INTEGER ? State(1, 0, 0, 0) : of_floats(1.0, 0.0);
  if (STATE == EXTREME) return State(0x80000000u, ~0u, 0, 0);
  if (STATE == EXPONENTIALS) return of_floats(-INFINITY, 0.0);
  return State(0);
}

// Returns exp(x - top), which is 1 and not NaN for equal infinities.
float exp_below(float x, float top) { return x == top ? 1.0 : keep_nan(x - top, exp(x - top)); }

State combine(State a, State b) {
  vec4 x = uintBitsToFloat(a), y = uintBitsToFloat(b);
  if (STATE == NONZEROS || STATE == ZEROS) return a + b;
  if (STATE == MOMENTS) return floatBitsToUint(combine_moments(x, y));
  if (STATE == EXPONENTIALS) {
    float top = y.x > x.x ? y.x : x.x;
    return of_floats(top, x.y * exp_below(x.x, top) + y.y * exp_below(y.x, top));
  }
  if (STATE == EXTREME) {
    bool earlier = INDEXED && b.y < a.y, on_a_tie = LONG_KEY && a.z != b.z ? b.z > a.z : earlier;
    return int(b.x) > int(a.x) || (b.x == a.x && on_a_tie) ? b : a;
  }
  if (STATE == PRODUCT && INTEGER) return State(multiply64(a.xy, b.xy), 0, 0);
  if (STATE == SUM && INTEGER) return State(add64(a.xy, b.xy), 0, 0);
  return of_floats(STATE == PRODUCT ? x.x * y.x : x.x + y.x, 0.0);
}
