// Normalises groups of channels, divided among invocations as in reduce/walk.glsl. A row is one group of one sample:
// `members` channels of `pixels` elements each. With COLUMNS, the tensor is (samples, pixels, channels) instead.
// Layer norm is the case of one group and one pixel.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"

layout(push_constant) uniform Arguments {
  Source source, statistics, weight, bias;
  Target target, means, scales;
  Divisor segments, columns, groups_of_sample, members, pixels;
  uint count;
  int length;
  float share, eps;  // share is 1 / (elements in a group)
};

#include "norm/rescale.glsl"
#include "reduce/moments.glsl"

layout(constant_id = 10) const bool CENTRED = true;  // false for RMS norm
layout(constant_id = 11) const int WEIGHT = 0;  // this and the next two are type codes, or 0 for an absent tensor
layout(constant_id = 12) const int BIAS = 0;
layout(constant_id = 13) const int SAVED = 0;  // of `means` and `scales`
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

// Loads the weights or biases for the vector that starts at `channel`.
uvec4 parameters(Source from, int channel, int type) {
  if (type == 0) return uvec4(0);
  return load(advance(Address(from), channel, SIZE_OF(type)), (PLANAR ? 1 : VECTOR) * SIZE_OF(type));
}

void save(Target to, int index, float value) {
  store(advance(Address(to), index, SIZE_OF(SAVED)), SIZE_OF(SAVED), narrow_float(value, SAVED));
}

void main() {
  begin_walk();
  load_step(segment, SIZE_OF(FROM));
  vec3 found = WHOLE ? moments().yzw : vec3(0), factors[PARTS];
  UNROLLED(p, PARTS) {
    uint group = uint(column + p);
    int member = COLUMNS ? split(group, members) : 0;
    int index = COLUMNS ? outer * int(groups_of_sample.x) + int(group) : outer;
    if (!WHOLE) found = CENTRED ? statistic(index).yzw : vec3(0, 0, statistic(index).x);
    bool huge = MAY_OVERFLOW && found.z < 0.0;
    float variance = abs(found.z) * share + (huge ? 0.0 : eps);
    float scale = keep_nan(variance, inversesqrt(variance)) * (huge ? SHRINK : 1.0);
    factors[p] = vec3(found.xy, scale);
    if (SAVED != 0 && live && lane + segment + member == 0) {
      if (CENTRED) save(means, index, is_nan(found.y) ? found.x : found.x + found.y);
      save(scales, index, scale);
    }
  }
  uint row = uint(outer);
  int first_channel = COLUMNS ? column : split(row, groups_of_sample) * int(members.x);
  UNROLLED(i, LOADS) {
    uint member = !COLUMNS && inside(i, 0) ? position(i, 0) : 0u;
    if (PLANAR) split(member, pixels);
    int channel = first_channel + int(member);
    uvec4 weights = parameters(weight, channel, WEIGHT), biases = parameters(bias, channel, BIAS);
    vec4 values[2] = {vec4(0), vec4(0)};
    UNROLLED(v, VECTOR) {
      vec3 factor = factors[v % PARTS];
      precise float deviation = CENTRED ? element(i, v) - factor.x : element(i, v);
      float x = deviation * factor.z;
      if (CENTRED) x -= factor.y * factor.z;
      if (WEIGHT != 0) x *= unpack(weights, PLANAR ? 0 : v, WEIGHT);
      if (BIAS != 0) x += unpack(biases, PLANAR ? 0 : v, BIAS);
      values[v / 4][v % 4] = x;
    }
    store_vector(i, values);
  }
}
