// The input pixels that a resize reads along one axis. The including file defines CENTRED.
#include "spatial/cubic.glsl"

struct Taps { ivec4 places; vec4 weights; };

// Returns the input positions and weights, `wanted` of each, for result pixel `at` along one axis.
Taps taps(int at, float scale, int second, int size, int wanted) {
  float middle = float(at) + (CENTRED ? 0.5 : 0.0);
  precise float position = CENTRED && wanted > 1 ? fma(middle, scale, -0.5) : middle * scale;
  if (wanted == 1 && CENTRED && at >= second) position = max(position, 1.0);
  if (wanted == 2) position = max(position, 0.0);
  int whole = min(int(floor(min(position, 2147483520.0))), size - 1);
  float t = clamp(position - float(whole), 0.0, 1.0);
  ivec4 places = clamp(whole + min(ivec4(0, 1, -1, 2), size - 1 - whole), 0, size - 1);
  return Taps(places, wanted == 4 ? vec4(near(t), near(1.0 - t), far(1.0 + t), far(2.0 - t)) : vec4(1.0 - t, t, 0, 0));
}
