// The packed weights of a separable convolution's 1x1 layer: whole fragments, ordered by step along k and then along n.
//
// A fragment is normally column-major. Where each invocation holds one 16-byte chunk of it, it is stored as those
// chunks, in the driver's own order. With NVIDIA's coopMatLoad from memory, the whole shader takes up to 80% longer.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require

layout(constant_id = 23) const int SUBGROUP = 32;
layout(constant_id = 25) const int FRAGMENT_N = 16;
layout(constant_id = 26) const int FRAGMENT_K = 16;
const int FRAGMENT_CHUNKS = FRAGMENT_N * FRAGMENT_K / 8;

#define Right coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define HOLDS_ONE_CHUNK(fragment) (FRAGMENT_CHUNKS == SUBGROUP && fragment.length() == 8)
