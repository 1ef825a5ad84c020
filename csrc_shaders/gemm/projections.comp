// A single row times up to three matrices, which may be quantized and which each lie where they are. All are contiguous
// along k. The result has their columns side by side or, with GATED, is the epilogue of the first times the second.
// A team of LANES invocations shares COLUMNS sums, and its lanes take turns along k.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;  // of the row and the biases
layout(constant_id = 2) const int COLUMNS = 4;  // a power of two from 2; also the loads of weights in flight
layout(constant_id = 3) const int LANES = 32;  // a multiple of BLOCK
layout(constant_id = 4) const int LOADED = 8;  // weights per load
layout(constant_id = 5) const bool QUANTIZED = false;
layout(constant_id = 6) const bool BIASED = false;
layout(constant_id = 7) const bool GATED = false;

layout(push_constant) uniform Arguments {
  Source a, b, b1, b2, scales, scales1, scales2, bias, bias1, bias2;
  Target target;
  int k, n, start1, start2;  // the last two are where the second and the third matrix begin, in the result's columns
};

#include "gemm/quantized.glsl"

const int SIZE = SIZE_OF(TYPE), BLOCK = 32;
const int PIECE = LOADED * SIZE > 16 ? 16 / SIZE : LOADED;  // elements per load of the row
const int RESULTS = GATED ? COLUMNS / 2 : COLUMNS;  // of a team. The sums of the first matrix come first

shared float parts[THREADS * COLUMNS];
float sums[COLUMNS];
Address weight_rows[COLUMNS], scale_rows[COLUMNS];

// Returns the matrix of a team's sum `j`, and its row there. Results past the end repeat the last.
ivec2 source_of(uint first, int j) {
  int column = int(min(first + uint(j) % RESULTS, uint(n - 1)));
  if (GATED) return ivec2(j / RESULTS, column);
  return column < start1 ? ivec2(0, column) : column < start2 ? ivec2(1, column - start1) : ivec2(2, column - start2);
}

#define OF_MATRIX(name, which) ((which) == 0 ? Address(name) : (which) == 1 ? Address(name##1) : Address(name##2))

// Adds the terms of LOADED elements from k = `depth`.
void accumulate(uint depth) {
  uvec4 weights[COLUMNS], groups[COLUMNS];
  UNROLLED(j, COLUMNS) {
    if (QUANTIZED) {
      weights[j] = load_weights(advance(weight_rows[j], byte_of(depth), 1), depth, LOADED);
      int group = GROUP_SIZE == 0 ? 0 : int(depth / GROUP_DIVISOR);
      groups[j] = load(advance(scale_rows[j], group, SCALE_BYTES), SCALE_BYTES);
    } else weights[j] = load(advance(weight_rows[j], int(depth), SIZE), LOADED * SIZE);
  }
  UNROLLED(piece, LOADED / PIECE) {
    uvec4 inputs = load(advance(Address(a), int(depth) + piece * PIECE, SIZE), PIECE * SIZE);
    UNROLLED(v, PIECE) UNROLLED(j, COLUMNS) {
      float weight = QUANTIZED ? dequantized(weights[j], piece * PIECE + v, groups[j]) : unpack(weights[j], v, TYPE);
      sums[j] += unpack(inputs, v, TYPE) * weight;
    }
  }
}

// Leaves BLOCK partial sums from the team's `start` in `parts`. Each lane writes where only that lane has read.
void add_parts(uint start, uint lane) {
  UNROLLED(j, COLUMNS) parts[start + lane * COLUMNS + j] = sums[j];
  barrier();
  if (lane < BLOCK) {
    float total = 0.0;
    UNROLLED(i, LANES * COLUMNS / BLOCK) total += parts[start + lane + i * BLOCK];
    parts[start + lane] = total;
  }
  barrier();
}

float bias_of(uint first, int j) {
  ivec2 at = source_of(first, j);
  return BIASED ? unpack(load(advance(OF_MATRIX(bias, at.x), at.y, SIZE), SIZE), 0, TYPE) : 0.0;
}

float total_of(uint start, int j) {
  float total = 0.0;
  UNROLLED(i, BLOCK / COLUMNS) total += parts[start + j + i * COLUMNS];
  return total;
}

void main() {
  uint self = gl_LocalInvocationID.x, lane = self % LANES, start = (self - lane) * COLUMNS;
  uint first = (group_index() * (THREADS / LANES) + self / LANES) * RESULTS;
  UNROLLED(j, COLUMNS) {
    ivec2 at = source_of(first, j);
    int pitch = QUANTIZED ? byte_of(uint(k - 1)) + 1 : k;
    weight_rows[j] = advance(OF_MATRIX(b, at.x), at.y * pitch, QUANTIZED ? 1 : SIZE);
    scale_rows[j] = advance(OF_MATRIX(scales, at.x), first_group(uint(at.y)), SCALE_BYTES);
    sums[j] = 0.0;
  }
  int own = int(lane % RESULTS);
  vec2 biases = vec2(bias_of(first, own), GATED ? bias_of(first, own + RESULTS) : 0.0);
  [[dont_unroll]] for (uint depth = lane * LOADED; depth < uint(k); depth += LANES * LOADED) accumulate(depth);
  add_parts(start, lane);
  if (lane >= RESULTS || first + lane >= uint(n)) return;
  int column = int(first + lane);
  float result = epilogue(vec4(total_of(start, own) + biases.x), preload(column), column, 0, column).x;
  if (GATED) result *= total_of(start, own + RESULTS) + biases.y;
  store(advance(Address(target), column, OUT_SIZE), OUT_SIZE, pack(vec4(result, 0, 0, 0), vec4(0), OUT_TYPE));
}
