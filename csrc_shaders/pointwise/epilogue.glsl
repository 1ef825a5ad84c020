// The hooks through which a shader applies a pointwise program to its results. ops/pointwise/epilogue.py plans them.
//
// The plan divides the result's dimensions into two groups. `inner` and `outer` are an element's flat indices in them,
// and `at` is its offset in the target. All three must be in range, even for results that are not stored.
#include "pointwise/library.glsl"

layout(constant_id = 90) const int OUT_TYPE = FLOAT32;  // the target's, which is a floating type
layout(constant_id = 91) const int OUT_VECTOR = 1;  // results in a call, adjacent along `inner`: 1, 2 or 4
const int OUT_SIZE = SIZE_OF(OUT_TYPE);

// Operands that depend on `inner` alone, such as a bias. They are loaded once for many values of `outer`.
struct Preloaded {
  uvec4 first, second;
};

Preloaded preloaded_from(const uvec4 first, const uvec4 second) { return Preloaded(first, second); }
uvec4 preloaded_bits(const Preloaded both, const int which) { return which == 0 ? both.first : both.second; }
float lane_of(const vec4 values, const int lane) { return values[lane]; }
vec4 from_lanes(const float x, const float y, const float z, const float w) { return vec4(x, y, z, w); }

// The three hooks. `load_ahead` loads one operand that differs for each result, such as a residual, so that a shader can
// have several of those loads in flight. `apply_epilogue` returns the program's results for the first OUT_VECTOR
// `values`, not yet rounded.
Preloaded preload(const int inner) { return preloaded_from(uvec4(0), uvec4(0)); }

uvec4 load_ahead(const int inner, const int outer, const int at) { return uvec4(0); }

vec4 apply_epilogue(const vec4 values, const Preloaded preloaded, const uvec4 ahead, const int inner, const int outer,
                    const int at) {
  keep_library();
  preloaded_bits(preloaded, 0);
  return from_lanes(lane_of(values, 0), 0.0, 0.0, 0.0);
}

vec4 epilogue(const vec4 values, const Preloaded preloaded, const int inner, const int outer, const int at) {
  return apply_epilogue(values, preloaded, load_ahead(inner, outer, at), inner, outer, at);
}
