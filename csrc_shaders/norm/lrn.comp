// Local response norm over the middle axis of a dense (outer, CHANNELS, inner). An invocation computes CHUNK channels
// of one position. Each window is summed from scratch, because a sliding sum would lose precision by cancellation, and
// would spread one inf to later channels.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int CHANNELS = 1;
layout(constant_id = 3) const int BEFORE = 2;  // the window of channel c is c - BEFORE to c + AFTER
layout(constant_id = 4) const int AFTER = 2;
layout(constant_id = 5) const int CHUNK = 16;
layout(constant_id = 6) const int VECTOR = 1;  // channels per access; above 1 only if inner is 1
layout(constant_id = 7) const bool INTERLEAVED = false;  // inner is 1
layout(constant_id = 8) const bool WIDE = false;  // the window does not fit in registers; CHUNK is 1
layout(constant_id = 9) const bool ORDINARY = true;  // k and beta are positive, and scale is not negative

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor inner;
  uint count;
  float scale, beta, k;
};

const int CHAIN = 256;  // the most terms added in sequence, since the rounding errors of equal terms accumulate
const bool CHAINS = BEFORE + AFTER > CHAIN;
const int SIZE = SIZE_OF(TYPE);
const int LEAD = WIDE ? 0 : (BEFORE + VECTOR - 1) / VECTOR * VECTOR;
const int HELD = LEAD + CHUNK + (WIDE ? 0 : (AFTER + VECTOR - 1) / VECTOR * VECTOR);

// Returns x / pow(k + scale * squares, beta), with C's special cases for pow, which GLSL leaves undefined.
float normalized(float x, float squares) {
  float base = k + scale * squares;
  if (ORDINARY) return x * (base < INFINITY ? exp2(-beta * log2(base)) : 1.0 / base);
  if (beta == 0.0 || base == 1.0) return x;
  bool whole = beta == floor(beta), odd = whole && fract(beta / 2.0) != 0.0;
  if (is_nan(base) || is_nan(beta) || (base < 0.0 && base > -INFINITY && !whole)) return NOT_A_NUMBER;
  float size = abs(base), factor = exp2(-beta * log2(size));
  if (size == 0.0 || size == INFINITY) factor = (size == 0.0) == (beta > 0.0) ? INFINITY : 0.0;
  return x * (base < 0.0 && odd ? -factor : factor);
}

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int step = INTERLEAVED ? 1 : int(inner.x);
  int position = INTERLEAVED ? 0 : split(rest, inner);
  int first = split(rest, (CHANNELS - 1) / CHUNK + 1) * CHUNK;
  int start = (int(rest) * CHANNELS + first) * step + position;
  Address from = advance(Address(source), start, SIZE), to = advance(Address(target), start, SIZE);

  if (WIDE) {
    float squares = 0.0, earlier = 0.0;
    for (int i = -min(BEFORE, first); i <= min(AFTER, CHANNELS - 1 - first); i++) {
      float x = unpack(load(advance(from, i * step, SIZE), SIZE), 0, TYPE);
      squares += x * x;
      if (CHAINS && (i & CHAIN - 1) == 0) earlier += squares, squares = 0.0;
    }
    if (CHAINS) squares += earlier;
    store(to, SIZE, pack(vec4(normalized(unpack(load(from, SIZE), 0, TYPE), squares)), vec4(0), TYPE));
    return;
  }

  float x[HELD];
  UNROLLED(v, HELD / VECTOR) {
    int i = v * VECTOR - LEAD;
    bool inside = (i >= 0 && i < CHUNK && IS_MULTIPLE(CHANNELS, CHUNK)) || uint(first + i) < uint(CHANNELS);
    uvec4 bits = load(advance(from, inside ? i * step : 0, SIZE), VECTOR * SIZE);
    UNROLLED(lane, VECTOR) x[v * VECTOR + lane] = inside ? unpack(bits, lane, TYPE) : 0.0;
  }
  UNROLLED(v, CHUNK / VECTOR) {
    vec4 results[2] = vec4[](vec4(0), vec4(0));
    UNROLLED(lane, VECTOR) {
      int centre = LEAD + v * VECTOR + lane;
      float squares = 0.0;
      UNROLLED(j, WIDE ? 0 : BEFORE + 1 + AFTER) squares += x[centre - BEFORE + j] * x[centre - BEFORE + j];
      results[lane / 4][lane % 4] = normalized(x[centre], squares);
    }
    if (IS_MULTIPLE(CHANNELS, CHUNK) || first + v * VECTOR < CHANNELS)
      store(advance(to, v * VECTOR * step, SIZE), VECTOR * SIZE, pack(results[0], results[1], TYPE));
  }
}
