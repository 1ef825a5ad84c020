// Softmax or log-softmax over the middle axis of a dense (outer, length, inner), divided as in reduce/walk.glsl.
#version 460
#include "include/common.glsl"

layout(push_constant) uniform Arguments {
  Source source, statistics;
  Target target;
  Divisor segments, columns;
  uint count;
  int length;
};

#include "norm/rescale.glsl"

layout(constant_id = 10) const bool LOGARITHM = false;
layout(constant_id = 11) const bool SAFE = false;  // a row that is all -inf gives zeros instead of NaN

float shift_of(float top) { return top == -INFINITY ? 0.0 : top; }

// Returns a row's maximum, and its sum of exp(x - maximum). The maximum may drop a NaN, but the sum keeps it.
vec2 top_and_sum() {
  float top = -INFINITY, sum = 0.0;
  EACH top = max(top, element(i, v));  // loads past the end repeat elements of the same row
  top = across_lanes(vec2(top, 0), true).x;
  EACH {
    float term = keep_nan(element(i, v), exp(element(i, v) - shift_of(top)));
    sum += inside(i, v) ? term : 0.0;
  }
  return vec2(top, across_lanes(vec2(sum, 0), false).x);
}

void main() {
  begin_walk();
  load_step(segment, SIZE_OF(FROM));
  vec2 found = WHOLE ? top_and_sum() : vec2(0);
  float shifts[PARTS], scales[PARTS];
  UNROLLED(p, PARTS) {
    if (!WHOLE) found = statistic(outer * inner + column + p).xy;
    float top = found.x, sum = found.y;
    shifts[p] = shift_of(top);
    scales[p] = is_nan(sum) || abs(top) == INFINITY ? NOT_A_NUMBER : LOGARITHM ? log(sum) : 1.0 / sum;
    if (SAFE && top == -INFINITY && !is_nan(sum)) scales[p] = 0.0;
  }
  UNROLLED(i, LOADS) if (needed(i)) {
    vec4 values[2] = {vec4(0), vec4(0)};
    UNROLLED(v, VECTOR) {
      float value;
      if (LOGARITHM) {
        precise float difference = (element(i, v) - shifts[v % PARTS]) - scales[v % PARTS];
        value = difference;
      } else value = exp(element(i, v) - shifts[v % PARTS]) * scales[v % PARTS];
      values[v / 4][v % 4] = value;
    }
    Address to = advance(advance(Address(target), start, SIZE_OF(TO)), int(position(i, 0)) * inner, SIZE_OF(TO));
    if (live && inside(i, 0)) store(to, VECTOR * SIZE_OF(TO), pack(values[0], values[1], TO));
  }
}
