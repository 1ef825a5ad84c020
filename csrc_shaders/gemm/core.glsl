// The tiled core of convolutions and matrix products: result[batch, m, n] = sum over k of A[batch, m, k] * B[batch, n, k].
// A workgroup owns a TILE_M x TILE_N tile. Two loaders bring TILE_K of each operand to shared memory, and fetch the
// next into registers while that is multiplied. The result is always adjacent along n, so the image of a
// convolution is A for NHWC and B for NCHW. A convolution's groups are the batches, and its k is (y, x, channel).
//
// The includer defines CHUNK_OF, `put` and `multiply`, calls `accumulate`, and hands its sums to `store_strip`.
#include "conv/window.glsl"

// How an operand lies in memory. The even kinds are adjacent along k.
const int ALONG_K = 0, ACROSS_K = 1, NHWC = 2, NCHW = 3;

layout(constant_id = 1) const int TILE_M = 64;
layout(constant_id = 2) const int TILE_N = 64;
layout(constant_id = 3) const int TILE_K = 16;
layout(constant_id = 4) const int STAGES = 1;  // tiles in shared memory; a second one saves a barrier a step
layout(constant_id = 5) const int A_KIND = ALONG_K;
layout(constant_id = 6) const int B_KIND = ALONG_K;
layout(constant_id = 7) const int A_VECTOR = 4;  // elements a load
layout(constant_id = 8) const int B_VECTOR = 4;
layout(constant_id = 9) const int OUT_KIND = ALONG_K;  // NHWC, NCHW, or else contiguous matrices
layout(constant_id = 10) const bool K_TAIL = true;  // k is no multiple of TILE_K
layout(constant_id = 11) const int GROUP_CHANNELS = 1;  // of the image
layout(constant_id = 12) const int CHANNELS = 1;

layout(push_constant) uniform Arguments {
  Source a, b, bias, residual, zeros;
  Target target;
  Divisor out_width, out_area;
  int m, n, k, batches, splits;
  int a_pitch, b_pitch, a_batch_stride, b_batch_stride;
  int height, width;
  float alpha, beta;
};

#include "gemm/epilogue.glsl"

const int TAPS = KERNEL_H * KERNEL_W;
const bool ONE_TAP_A_STEP = GROUP_CHANNELS % TILE_K == 0;
const bool PADDED = PADDING_H > 0 || PADDING_W > 0;
const bool MASKED = KERNEL_H <= 16 && KERNEL_W <= 16;  // a bit for each row and column of the window fits in a word

uint self;  // this invocation's number in the workgroup
int batch, part, tile_m, tile_n;

// Stores a chunk of an operand's tile, given the position of its first element.
void put(bool is_b, int stage, uint row, uint depth, uvec4 chunk);
void multiply(int stage);

#define OPERAND(name) a_##name
#define IS_B false
#include "gemm/loader.glsl"
#define OPERAND(name) b_##name
#define IS_B true
#include "gemm/loader.glsl"

// Finds this workgroup's tile, or returns false for a spare group. Neighbours share a tile of the image.
bool locate() {
  uint rest = group_index();
  int tiles_m = int((uint(m) + TILE_M - 1) / TILE_M), tiles_n = int((uint(n) + TILE_N - 1) / TILE_N);
  if (OUT_KIND == NCHW) tile_m = split(rest, tiles_m) * TILE_M;
  tile_n = split(rest, tiles_n) * TILE_N;
  if (OUT_KIND != NCHW) tile_m = split(rest, tiles_m) * TILE_M;
  part = PARTIAL ? split(rest, splits) : 0;
  batch = int(rest);
  return batch < batches;
}

// All taps of some channels come before the next channels, so that the image is read again from the nearest cache.
void fetch(uint step) {
  uint first = ONE_TAP_A_STEP && TAPS > 1 ? step % TAPS * GROUP_CHANNELS + step / TAPS * TILE_K : step * TILE_K;
  a_fetch(first);
  b_fetch(first);
}

void accumulate() {
  uint steps = (uint(k) + TILE_K - 1) / TILE_K, share = PARTIAL ? (steps + splits - 1) / splits : steps;
  uint step = uint(part) * share, end = min(step + share, steps);
  a_locate(advance(Address(a), batch * a_batch_stride, SIZE), tile_m, m, a_pitch);
  b_locate(advance(Address(b), batch * b_batch_stride, SIZE), tile_n, n, b_pitch);
  fetch(step);
  int stage = 0;
  [[dont_unroll]] do {
    a_stash(stage);
    b_stash(stage);
    barrier();
    if (++step < end) fetch(step);
    multiply(stage);
    if (STAGES == 1) barrier();
    else stage ^= 1;
  } while (step < end);
}

// An invocation stores strips of STRIP adjacent columns. What does not change from row to row is worked out once.
int strip_column, strip_offsets[STRIP];
uvec4 strip_biases[STRIP];

void locate_strip(int column) {
  strip_column = tile_n + column;
  UNROLLED(v, STRIP / OUT_VECTOR) {
    int at = int(min(uint(strip_column + v * OUT_VECTOR), uint(n - OUT_VECTOR)));
    if (BIAS == BIAS_BY_COLUMN) strip_biases[v] = load_bias((OUT_KIND == NHWC ? batch * n : 0) + at);
    if (OUT_KIND == NCHW) {
      uint image = uint(at);
      int pixel = split(image, out_area);
      strip_offsets[v] = (int(image) * batches + batch) * m * int(out_area.x) + pixel;
    } else strip_offsets[v] = batch * (OUT_KIND == NHWC ? n : m * n) + at;
  }
}

void store_strip(int row_in_tile, vec4 sums[2]) {
  bool inside = uint(tile_m + row_in_tile) < uint(m);
  int row = inside ? tile_m + row_in_tile : 0;
  int at = row * (OUT_KIND == NCHW ? int(out_area.x) : OUT_KIND == NHWC ? batches * n : n);
  uvec4 row_bias = BIAS == BIAS_BY_ROW ? load_bias(batch * m + row) : uvec4(0);
  UNROLLED(v, STRIP / OUT_VECTOR) {
    vec4 some[2] = vec4[](vec4(0), vec4(0));
    UNROLLED(i, OUT_VECTOR) some[i / 4][i % 4] = sums[(v * OUT_VECTOR + i) / 4][(v * OUT_VECTOR + i) % 4];
    bool wanted = inside && uint(strip_column + v * OUT_VECTOR) < uint(n);
    store_sums(at + strip_offsets[v], wanted, some, BIAS == BIAS_BY_COLUMN ? strip_biases[v] : row_bias, part, batches * m * n);
  }
}
