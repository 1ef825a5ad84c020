// The packed weights of a separable convolution's 1x1 layer: whole fragments, ordered by step along k and then along n.
//
// A fragment is normally column-major. Where each invocation holds one 16-byte chunk of it, it is stored as those
// chunks, in the driver's own order. With NVIDIA's coopMatLoad from memory, the whole shader takes up to 80% longer.
#define ELEMENT float16_t
#include "include/fragment_types.glsl"

layout(constant_id = 23) const int SUBGROUP = 32;
layout(constant_id = 25) const int FRAGMENT_N = 16;
layout(constant_id = 26) const int FRAGMENT_K = 16;
const int FRAGMENT_CHUNKS = FRAGMENT_N * FRAGMENT_K / 8;

#define HOLDS_ONE_CHUNK(fragment) (FRAGMENT_CHUNKS == SUBGROUP && fragment.length() == 8)
