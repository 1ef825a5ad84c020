// Converts loaded elements to a state, and a final state to the result.

layout(constant_id = 12) const bool LEAST = false;  // EXTREME finds the minimum
layout(constant_id = 13) const bool ABSOLUTE = false;  // EXTREME compares magnitudes
layout(constant_id = 14) const int DEGREE = 0;  // equals `power` if that is 1 or 2, and otherwise 0
layout(constant_id = 15) const bool ROOT = false;  // MOMENTS gives the standard deviation

// pow for x >= 0 or NaN. GLSL defines its own only for finite, positive x.
float raised(float x, float to) {
  if (is_nan(x)) return x;
  return x == 0.0 || x == INFINITY ? ((x == 0.0) == (to > 0.0) ? 0.0 : INFINITY) : pow(x, to);
}

// Maps a float's bits to an integer with the same order, or back. Floats are compared as integers because a device may
// flush subnormals.
uint ordered(uint bits) { return bits ^ uint(int(bits) >> 31) >> 1; }

// Returns the EXTREME state of element `v` of load `i`. `value_of` recovers the element from such a state.
State key_of(int i, int v) {
  uint index = 2u * position(i, v);
  if (INTEGER) {
    uvec2 value = widen_integer(item_of(loaded[i], v, SIZE_OF(FROM)), FROM) ^ (LEAST ? ~0u : 0u);
    return State(LONG_KEY ? value.y : value.x, index, value.x, 0);
  }
  uint bits = floatBitsToUint(element(i, v)) & (ABSOLUTE ? ~SIGN : ~0u) ^ (LEAST ? SIGN : 0u);
  if (INDEXED && bits == SIGN) return State(0, index + 1u, 0, 0);  // -0 ties with 0; bit 0 keeps its sign
  return State(is_nan(element(i, v)) ? ~SIGN : ordered(bits), index, 0, 0);
}

uvec4 value_of(State key) {
  uvec2 integer = (LONG_KEY ? key.zx : key.xx) ^ (LEAST ? ~0u : 0u);
  if (INTEGER) return narrow_integer(KIND_OF(FROM) == BOOL ? uvec2(integer.x, 0) : integer, TO);
  return narrow_float(uintBitsToFloat((ordered(key.x) | (INDEXED ? key.y << 31 : 0u)) ^ (LEAST ? SIGN : 0u)), TO);
}

State of_element(int i, int v) {
  if (STATE == EXTREME) return key_of(i, v);
  uvec4 item = item_of(loaded[i], v, SIZE_OF(FROM));
  if (STATE == NONZEROS || STATE == ZEROS) return convert(item, FROM, BOOL + 1) ^ State(STATE == ZEROS, 0, 0, 0);
  if (INTEGER) return State(widen_integer(item, FROM), 0, 0);
  float x = element(i, v);
  if (STATE == POWERS) x = DEGREE == 1 ? abs(x) : DEGREE == 2 ? x * x : raised(abs(x), power);
  return of_floats(x, 0.0);
}

#define EACH UNROLLED(i, LOADS) UNROLLED(v, ALONG)
#define OR_ELSE(value, otherwise) (inside(i, v) ? (value) : (otherwise))
#define X element(i, part + v)

// Returns the moments of the loaded elements times `unit`.
vec4 moments_of_step(int part, float unit) {
  float terms = 0.0, mean = 0.0;
  vec2 sums = vec2(0);
  EACH terms += OR_ELSE(1.0, 0.0);
  float share = 1.0 / max(terms, 1.0);
  EACH mean += OR_ELSE(X, 0.0) * (unit * share);
  EACH {
    precise float deviation = OR_ELSE(X * unit - mean, 0.0);
    sums += vec2(deviation, deviation * deviation);
  }
  if (MAY_OVERFLOW && unit == 1.0 && sums.y > MOST_SQUARES) sums.y = NOT_A_NUMBER;
  return moments_around(mean, sums, terms, share);
}

// Returns the state for one part of the loaded step. EXPONENTIALS and MOMENTS go over the elements twice, which is
// cheaper than combining them one by one.
State of_step(int part) {
  if (STATE == EXPONENTIALS) {
    float top = -INFINITY, sum = 0.0;
    EACH top = OR_ELSE(X > top ? X : top, top);
    EACH sum += OR_ELSE(exp_below(X, top), 0.0);
    return of_floats(top, sum);
  }
  if (STATE == MOMENTS) {
    vec4 moments = moments_of_step(part, 1.0);
    if (MAY_OVERFLOW && is_nan(moments.w)) moments = regrown(moments_of_step(part, SHRINK));
    return floatBitsToUint(moments);
  }
  State state = nothing();
  EACH state = combine(state, OR_ELSE(of_element(i, part + v), nothing()));
  return state;
}

// Divides, with one correction step. A device's division may be 2 ulp off, which would show in a mean of equal values.
float divided(float x, float by) {
  if (by == 0.0) return x > 0.0 ? INFINITY : NOT_A_NUMBER;
  precise float rough = x / by, better = rough + fma(-rough, by, x) / by;
  return is_nan(better) || abs(better) == INFINITY ? rough : better;
}

uvec4 result_of(State state) {
  vec4 x = uintBitsToFloat(state);
  if (STATE == EXTREME) return value_of(state);
  if (STATE == ZEROS) return uvec4(state.x == 0u, 0, 0, 0);
  if (STATE == NONZEROS) return convert(uvec4(state.x, 0, 0, 0), UNSIGNED + 4, SIZE_OF(TO) == 1 ? BOOL + 1 : TO);
  if (INTEGER) return convert(uvec4(state.xy, 0, 0), SIGNED + 8, TO);
  float value = x.x;
  if (STATE == SUM) value = divided(x.x, denominator);
  if (STATE == POWERS && DEGREE != 1) value = DEGREE == 2 ? keep_nan(x.x, sqrt(x.x)) : raised(x.x, 1.0 / power);
  if (STATE == EXPONENTIALS) value = is_nan(x.y) ? x.y : x.y == 0.0 ? -INFINITY : x.x + log(x.y);
  if (STATE == MOMENTS) {
    precise float unit = x.w < 0.0 ? 1.0 / SHRINK : 1.0, variance = divided(abs(x.w), denominator);
    precise float spread = ROOT ? keep_nan(variance, sqrt(variance)) * unit : variance * unit * unit;
    value = spread;
  }
  return TO == FLOAT16 ? uvec4(pack_pair(value, 0.0, TO), 0, 0, 0) : narrow_float(value, TO);
}

// Returns the second result: the index of an extreme, or the mean. An infinite mean has no remainder.
uvec4 second_of(State state) {
  if (STATE == EXTREME) return uvec4(state.y / 2u, 0, 0, 0);
  vec4 x = uintBitsToFloat(state);
  return narrow_float(x.x == 0.0 ? NOT_A_NUMBER : is_nan(x.z) ? x.y : x.y + x.z, TO);
}
