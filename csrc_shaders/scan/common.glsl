// Declarations for the shaders that compute prefix sums over the middle axis of a dense (outer, length, inner).
// The axis is cut into segments. A "walk" is LANES invocations that read one segment together, in `steps` steps of
// LOADS loads each. sum.glsl or product.glsl then says what a "sum" is.
#include "include/convert.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 4;
layout(constant_id = 4) const int LOADS = 4;  // a power of two
layout(constant_id = 5) const int LANES = 1;  // a power of two
layout(constant_id = 6) const bool COLUMNS = false;  // these three are as in reduce/walk.glsl
layout(constant_id = 7) const bool RAGGED = false;
layout(constant_id = 8) const bool WHOLE = false;
layout(constant_id = 9) const bool SEEDED = false;  // `seeds` holds the prefix sums of the segments' totals

layout(push_constant) uniform Arguments {
  Source source, seeds;
  Target target;
  Divisor segments, columns;  // columns is inner / VECTOR
  uint count;  // the number of walks
  int length, steps;
};
