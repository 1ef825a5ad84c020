// What the normalisation shaders do once they have a group's moments. The including file's push constants must have
// `target`, `means`, `scales`, `share` (1 / the elements in a group) and `eps`.
#include "reduce/moments.glsl"

layout(constant_id = 10) const bool CENTRED = true;  // false for RMS norm
layout(constant_id = 11) const int WEIGHT = 0;  // this and the next two are type codes, or 0 for an absent tensor
layout(constant_id = 12) const int BIAS = 0;
layout(constant_id = 13) const int SAVED = 0;  // of `means` and `scales`

// Returns a group's mean, the mean's remainder, and its reciprocal standard deviation.
vec3 factors_of(vec4 moments) {
  bool huge = MAY_OVERFLOW && moments.w < 0.0;
  float variance = abs(moments.w) * share + (huge ? 0.0 : eps);
  return vec3(moments.yz, keep_nan(variance, inversesqrt(variance)) * (huge ? SHRINK : 1.0));
}

void save(Target to, int index, float value) {
  store(advance(Address(to), index, SIZE_OF(SAVED)), SIZE_OF(SAVED), narrow_float(value, SAVED));
}

void save_statistics(int index, vec3 factors) {
  if (CENTRED) save(means, index, is_nan(factors.y) ? factors.x : factors.x + factors.y);
  save(scales, index, factors.z);
}

// Loads `count` weights or biases, starting at `channel`.
uvec4 parameters(Source from, int channel, int count, int type) {
  if (type == 0) return uvec4(0);
  return load(advance(Address(from), channel, SIZE_OF(type)), count * SIZE_OF(type));
}

// Normalises `x`, and applies item `v` of the loaded weights and biases.
float normalized(float x, vec3 factors, uvec4 weights, uvec4 biases, int v) {
  precise float deviation = CENTRED ? x - factors.x : x;
  float y = deviation * factors.z;
  if (CENTRED) y -= factors.y * factors.z;
  if (WEIGHT != 0) y *= unpack(weights, v, WEIGHT);
  if (BIAS != 0) y += unpack(biases, v, BIAS);
  return y;
}

#include "include/finish.glsl"
