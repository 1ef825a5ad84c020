// Normalises groups of channels, divided among invocations as in reduce/walk.glsl. A row is one group of one sample:
// some channels of `pixels` elements each. Layer norm is the case of one group and one pixel.
// The epilogue's `outer` is the sample.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(push_constant) uniform Arguments {
  Source source, statistics, weight, bias;
  Target target, means, scales;
  Divisor segments, groups_of_sample, pixels;
  uint count;
  int length;
  float share, eps;
};

const Divisor columns = Divisor(1);  // not a push constant, to leave room for the epilogue's

#include "norm/rescale.glsl"
#include "norm/affine.glsl"

layout(constant_id = 14) const bool PLANAR = false;  // a vector lies within one channel

// Returns the moments of a row that is in registers. It guards against overflow of the squares only if the mean is
// huge, a test that costs nothing per element.
vec4 moments() {
  float mean = 0.0;
  if (CENTRED) {
    EACH mean += inside(i, v) ? element(i, v) * share : 0.0;
    mean = across_lanes(vec2(mean, 0), false).x;
  }
  bool huge = CENTRED && MAY_OVERFLOW && abs(mean) > 1e17;
  precise float unit = huge ? SHRINK : 1.0, centre = mean * unit;
  vec2 sums = vec2(0);
  EACH {
    precise float x = inside(i, v) ? (CENTRED ? fma(element(i, v), unit, -centre) : element(i, v)) : 0.0;
    sums += vec2(x, x * x);
  }
  sums = across_lanes(sums, false);
  if (!CENTRED) return vec4(0, 0, 0, sums.y);
  vec4 found = moments_around(centre, sums, float(length), share);
  return huge ? regrown(found) : found;
}

void main() {
  begin_walk();
  load_step(segment, SIZE_OF(FROM));
  vec3 factors = factors_of(WHOLE ? moments() : CENTRED ? statistic(outer) : vec4(0, 0, 0, statistic(outer).x));
  if (SAVED != 0 && live && lane + segment == 0) save_statistics(outer, factors);
  uint row = uint(outer);
  int group = split(row, groups_of_sample);
  UNROLLED(i, LOADS) {
    int place = group * length + (inside(i, 0) ? int(position(i, 0)) : 0);  // within the sample
    uint quotient = uint(place);
    if (PLANAR) split(quotient, pixels);
    int channel = int(quotient), channels = PLANAR ? 1 : VECTOR;
    uvec4 weights = parameters(weight, channel, channels, WEIGHT), biases = parameters(bias, channel, channels, BIAS);
    vec4 values[2] = {vec4(0), vec4(0)};
    UNROLLED(v, VECTOR) values[v / 4][v % 4] = normalized(element(i, v), factors, weights, biases, PLANAR ? 0 : v);
    if (live && inside(i, 0))
      finish(values, preload_half(place, 0), preload_half(place, 1), place, int(row), start + int(position(i, 0)));
  }
}
