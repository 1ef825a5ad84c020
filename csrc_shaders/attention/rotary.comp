// Rotary embedding of queries and keys, which are (batch, token, head, DEPTH) with a pitch between tokens. An invocation
// rotates VECTOR elements of the first half of a head with those of the second half.
// With a NORM, each head first passes through an RMS norm, for which every invocation reads the whole head.
// With an INDEX, the keys go to their places in a cache, and the same invocation copies the values to theirs.
#version 460
#include "include/common.glsl"
#include "include/fault.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int DEPTH = 64;
layout(constant_id = 4) const int QUERY_HEADS = 1;
layout(constant_id = 5) const int KEY_HEADS = 0;
layout(constant_id = 6) const int QUERY_STEP = 0;  // this and the next two are strides between heads
layout(constant_id = 7) const int KEY_STEP = 0;
layout(constant_id = 8) const int VALUE_STEP = 0;
layout(constant_id = 9) const int INDEX = 0;  // 0, or one of the two kinds below
layout(constant_id = 10) const int QUERY_PITCH = 0;  // this and the next two are strides between tokens
layout(constant_id = 11) const int KEY_PITCH = 0;
layout(constant_id = 12) const int VALUE_PITCH = 0;
layout(constant_id = 13) const bool NORM = false;
layout(constant_id = 14) const bool ROUNDS = false;  // the norm rounds to TYPE before its weight, as well as after
layout(constant_id = 15) const uint EPS = 0u;  // as the bits of an fp32

// `index` has each token's place, or else one number: the place after the last token's.
const int PLACES = 1, END = 2;

layout(push_constant) uniform Arguments {
  Source query, key, value, cosines, sines, index, weights;
  Target queries, keys, values, fault;
  Divisor tokens;
  int angle_strides[2], cache_strides[3];  // by batch, token and head
  uint count;
  int bound;
};

const int SIZE = SIZE_OF(TYPE), BYTES = VECTOR * SIZE, HALF = DEPTH / 2;

uvec4 fetch(Address from, int at) { return load(advance(from, at, SIZE), BYTES); }

// Returns a * b, rounded to TYPE as eager mode does.
float product(float a, float b) {
  float exact = rounded_product(a, b);
  uint zero = count >> 31;  // unknown to the driver, which would otherwise drop both conversions
  return SIZE == 2 ? unpack(uvec4(pack_pair(exact, 0.0, TYPE) | zero), 0, TYPE) : exact;
}

// Returns the factor that normalises the head at `start`.
float norm_of(Address source, int start) {
  float sum = 0.0;
  [[dont_unroll]] for (int at = 0; at < DEPTH; at += 4 * VECTOR) UNROLLED(i, 4) {
    bool inside = IS_MULTIPLE(DEPTH, 4 * VECTOR) || at + i * VECTOR < DEPTH;
    uvec4 bits = inside ? fetch(source, start + at + i * VECTOR) : uvec4(0);
    UNROLLED(v, VECTOR) sum += unpack(bits, v, TYPE) * unpack(bits, v, TYPE);
  }
  float variance = sum / float(DEPTH) + uintBitsToFloat(EPS);
  return keep_nan(variance, inversesqrt(variance));
}

// Multiplies a vector by `factor`, and by the fp32 weights from number `at`.
uvec4 normalized(uvec4 bits, float factor, int at) {
  vec4 results[2] = {vec4(0), vec4(0)};
  UNROLLED(v, VECTOR) {
    float x = unpack(bits, v, TYPE), weight = uintBitsToFloat(load(advance(Address(weights), at + v, 4), 4).x);
    results[v / 4][v % 4] = (ROUNDS ? product(x, factor) : x * factor) * weight;
  }
  return pack(results[0], results[1], TYPE) | count >> 31;
}

// Returns own * cosine + sign * other * sine.
uvec4 rotated(uvec4 own, uvec4 other, float sign, uvec4 cosine, uvec4 sine) {
  vec4 sums[2] = {vec4(0), vec4(0)};
  UNROLLED(v, VECTOR) {
    float turned = product(sign * unpack(other, v, TYPE), unpack(sine, v, TYPE));
    sums[v / 4][v % 4] = product(unpack(own, v, TYPE), unpack(cosine, v, TYPE)) + turned;
  }
  return pack(sums[0], sums[1], TYPE);
}

// Returns a token's place in the cache. If that is out of range, reports it and returns -1.
int place_of(int token) {
  uvec2 place = load(advance(Address(index), INDEX == PLACES ? token : 0, 8), 8).xy;
  if (INDEX == END) {
    uint back = tokens.x - uint(token);
    place -= uvec2(back, place.x < back ? 1 : 0);
  }
  if (place.y == 0u && place.x < uint(bound)) return int(place.x);
  report_index(Address(fault), place, bound);
  return -1;
}

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int column = VECTOR * split(rest, HALF / VECTOR), head = split(rest, QUERY_HEADS + KEY_HEADS), row = int(rest);
  int token = split(rest, tokens), batch = int(rest);
  bool is_key = head >= QUERY_HEADS;
  if (is_key) head -= QUERY_HEADS;

  Address source = is_key ? Address(key) : Address(query);
  int from = column + (is_key ? row * KEY_PITCH + head * KEY_STEP : row * QUERY_PITCH + head * QUERY_STEP);
  int angle = column + batch * angle_strides[0] + token * angle_strides[1];
  uvec4 first = fetch(source, from), second = fetch(source, from + HALF);
  if (NORM) {
    float factor = norm_of(source, from - column);
    int at = column + (is_key ? DEPTH : 0);
    first = normalized(first, factor, at), second = normalized(second, factor, at + HALF);
  }
  uvec4 low = rotated(first, second, -1.0, fetch(Address(cosines), angle), fetch(Address(sines), angle));
  uvec4 high = rotated(second, first, 1.0, fetch(Address(cosines), angle + HALF), fetch(Address(sines), angle + HALF));

  int to = column + (row * (is_key ? KEY_HEADS : QUERY_HEADS) + head) * DEPTH;
  bool cached = INDEX != 0 && is_key;
  if (cached) {
    from = column + row * VALUE_PITCH + head * VALUE_STEP;
    first = fetch(Address(value), from), second = fetch(Address(value), from + HALF);
    int place = place_of(token);
    if (place < 0) return;
    to = column + batch * cache_strides[0] + place * cache_strides[1] + head * cache_strides[2];
  }
  Address target = is_key ? Address(keys) : Address(queries);
  store(advance(target, to, SIZE), BYTES, low);
  store(advance(target, to + HALF, SIZE), BYTES, high);
  if (cached) {
    store(advance(Address(values), to, SIZE), BYTES, first);
    store(advance(Address(values), to + HALF, SIZE), BYTES, second);
  }
}
