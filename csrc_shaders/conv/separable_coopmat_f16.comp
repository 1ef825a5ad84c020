// A depthwise convolution of an NHWC image and the 1x1 convolution after it, in fp16 with fp32 sums.
// A workgroup computes COLUMNS output channels of PATCHES patches of pixels, in three phases:
//
// 1. Each invocation computes VECTOR channels of one patch of the depthwise layer. They go to shared memory as the
//    matrix A, which has a row for each pixel and holds all the channels. So no loop has a barrier.
// 2. Each of the first OWNERS subgroups multiplies DOWN x ACROSS fragments, over one of SLICES parts of the channels.
//    The weights come straight from memory: see separable_weights.glsl.
// 3. The products replace A in shared memory. A patch's invocations add its slices and store it, in strips of four.
//
// Rows of A that have no pixel are never written. Each affects only its own row of products, which nothing reads.
#version 460
#include "include/common.glsl"
#include "conv/separable_weights.glsl"
#include "include/window.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 2) const int CHANNELS = 4;  // of the input; this and the next are multiples of 4
layout(constant_id = 3) const int OUTPUTS = 4;
layout(constant_id = 4) const bool BIAS = false;  // of the depthwise layer
layout(constant_id = 5) const int IN_GAP = 0;  // elements skipped after each pixel of a slice of channels
layout(constant_id = 6) const int OUT_GAP = 0;
layout(constant_id = 7) const int VECTOR = 4;  // 2 or 4
layout(constant_id = 8) const int TILE_H = 1;
layout(constant_id = 9) const int TILE_W = 1;
layout(constant_id = 10) const int AHEAD = 1;
layout(constant_id = 11) const int PATCHES = 1;
layout(constant_id = 12) const int COLUMNS = 4;  // OUTPUTS, or whole fragments; at most 4 * CHANNELS / VECTOR
layout(constant_id = 13) const int DOWN = 1;
layout(constant_id = 14) const int ACROSS = 1;
layout(constant_id = 15) const int SLICES = 1;
layout(constant_id = 16) const int DEEP = 1;  // steps along k whose weights a subgroup holds at once
layout(constant_id = 17) const bool EARLY = false;  // later phases start their loads before the first, and not after it
layout(constant_id = 24) const int FRAGMENT_M = 16;

layout(push_constant) uniform Arguments {
  Source source, taps, bias, weight;
  Target target;
  Divisor tiles_x, tiles_y;
  uint count;  // of patches
  int height, width, out_height, out_width;
};

const int TYPE = FLOAT16, SIZE = 2, READ = VECTOR, IN_STEP = CHANNELS + IN_GAP;
const int BLOCK_H = KERNEL_H, BLOCK_W = KERNEL_W;
const bool ONE_BLOCK = true;
#include "conv/patch.glsl"

// The hooks of the depthwise layer's own program, as in gemm/prologue.glsl. It reads no tensors, so needs no indices.
Preloaded prologue_preload(const int inner) { return Preloaded(uvec4(0), uvec4(0)); }
vec4 prologue(const vec4 values, const Preloaded preloaded, const int inner, const int outer) { return values; }

#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Weights { uvec4 chunks[]; };

const int AREA = TILE_H * TILE_W, LANES = CHANNELS / VECTOR;  // a patch's pixels and invocations
// The fragments along m, n and k of a workgroup, and those along n of the weights.
const int ALL_DOWN = CEIL_DIV(PATCHES * AREA, FRAGMENT_M), ALL_ACROSS = CEIL_DIV(COLUMNS, FRAGMENT_N);
const int STEPS = CEIL_DIV(CHANNELS, FRAGMENT_K), WEIGHTS_ACROSS = CEIL_DIV(OUTPUTS, FRAGMENT_N);
const int OWNERS = ALL_DOWN / DOWN * (ALL_ACROSS / ACROSS) * SLICES, ROUNDS = CEIL_DIV(STEPS, SLICES * DEEP);
const bool WHOLE_ROUNDS = ROUNDS * SLICES * DEEP == STEPS;
const int STRIPS = COLUMNS / 4, PIXELS_A_PASS = LANES / STRIPS, PASSES = CEIL_DIV(AREA, PIXELS_A_PASS);
// Pitches are in words, and padded to avoid bank conflicts.
const int ROWS = ALL_DOWN * FRAGMENT_M, A_PITCH = (STEPS * FRAGMENT_K / 8 | 1) * 4;
const int PRODUCTS_PITCH = ALL_ACROSS * FRAGMENT_N + 8;

shared uint words[ROWS * (A_PITCH > SLICES * PRODUCTS_PITCH ? A_PITCH : SLICES * PRODUCTS_PITCH)];
Sums products[DOWN * ACROSS];
Left left[DOWN];
Right right[DEEP * ACROSS];
uvec4 ahead[PASSES];
Preloaded preloaded;

// This invocation's patch, and its part in it.
bool has_patch;
int first_row, first_pixel, out_x, out_y, lane, first_column;
// This subgroup's first fragment along each axis, in the workgroup's tile.
int own_down, own_across, slice;

bool is_owner() { return OWNERS * SUBGROUP == THREADS || gl_SubgroupID < OWNERS; }
int strip() { return int(uint(lane) % STRIPS); }
int pixel_of_pass(int pass) { return int(uint(lane) / STRIPS) + pass * PIXELS_A_PASS; }
int column() { return min(first_column + 4 * strip(), OUTPUTS - 4); }

// Returns the index in the result of the pixel that this invocation stores in a pass, or -1.
int stored_pixel(int pass) {
  uint y = uint(pixel_of_pass(pass));
  int x = split(y, TILE_W);
  bool wanted = has_patch && y < TILE_H && lane < PIXELS_A_PASS * STRIPS;
  wanted = wanted && (IS_MULTIPLE(OUTPUTS, COLUMNS) || first_column + 4 * strip() < OUTPUTS);
  return wanted && out_y + int(y) < out_height && out_x + x < out_width ? first_pixel + int(y) * out_width + x : -1;
}

int offset_of(int pixel) { return pixel * (OUTPUTS + OUT_GAP) + column(); }

void store_row(int y) {
  UNROLLED(x, TILE_W) {
    vec4 values = prologue(sums[y * TILE_W + x], prologue_preload(0), 0, 0);
    uvec4 bits = pack(values, vec4(0), TYPE);
    UNROLLED(i, VECTOR / 2) words[(first_row + y * TILE_W + x) * A_PITCH + lane * (VECTOR / 2) + i] = bits[i];
  }
}

void compute_depthwise() {
  int channel = lane * VECTOR;
  vec4 first = BIAS ? unpack4(load(advance(Address(bias), channel, SIZE), VECTOR * SIZE), 0, TYPE) : vec4(0);
  UNROLLED(i, AREA) sums[i] = first;
  Address taps_at = advance(Address(taps), (channel >> 2) * KERNEL_H * KERNEL_W * 4 + (channel & 3), SIZE);
  add_block(taps_at, out_y * STRIDE_H - PADDING_H, out_x * STRIDE_W - PADDING_W);
  if (!IS_MULTIPLE(CHANNELS, FRAGMENT_K))  // zeros fill the last step
    for (int row = lane; row < AREA; row += LANES)
      UNROLLED(i, (STEPS * FRAGMENT_K - CHANNELS) / 2) words[(first_row + row) * A_PITCH + CHANNELS / 2 + i] = 0u;
}

int step_at(int round, int depth) { return (slice * ROUNDS + round) * DEEP + depth; }

// Loads `right[i]` for a round. A fragment that is past the end of the weights repeats the last, and is not used.
void load_weights(int round, int i) {
  int step = step_at(round, i / ACROSS), across = int(uint(first_column) / FRAGMENT_N) + own_across + i % ACROSS;
  if (!WHOLE_ROUNDS) step = min(step, STEPS - 1);
  if (!IS_MULTIPLE(WEIGHTS_ACROSS, ALL_ACROSS)) across = min(across, WEIGHTS_ACROSS - 1);
  Weights weights = Weights(advance(Address(weight), step * WEIGHTS_ACROSS + across, 16 * FRAGMENT_CHUNKS));
  if (HOLDS_ONE_CHUNK(right[i])) {
    uvec4 bits = weights.chunks[gl_SubgroupInvocationID];
    UNROLLED(e, FRAGMENT_N * FRAGMENT_K / SUBGROUP) right[i][e] = unpackFloat2x16(bits[e / 2 & 3])[e & 1];
  } else coopMatLoad(right[i], weights.chunks, 0, FRAGMENT_K / 8, BY_COLUMNS);
}

// Starts to load the first weights, and the operands of the epilogue.
void fetch() {
  if (is_owner()) UNROLLED(i, DEEP * ACROSS) load_weights(0, i);
  preloaded = preload(column());
  UNROLLED(pass, PASSES) {
    int pixel = max(stored_pixel(pass), 0);
    ahead[pass] = load_ahead(column(), pixel, offset_of(pixel));
  }
}

// Multiplies DEEP steps, and if `more` follow, loads their weights. One flat loop keeps the fragments in registers: see
// gemm/cooperative.glsl.
void multiply(int round, const bool more) {
  UNROLLED(i, DEEP * ACROSS * DOWN) {
    int down = i % DOWN, held = i / DOWN, across = held % ACROSS, step = step_at(round, held / ACROSS);
    if (WHOLE_ROUNDS || step < STEPS) {
      int at = (own_down + down) * FRAGMENT_M * A_PITCH + step * (FRAGMENT_K / 2);
      if (across == 0) coopMatLoad(left[down], words, at, A_PITCH, BY_ROWS);
      products[down * ACROSS + across] = coopMatMulAdd(left[down], right[held], products[down * ACROSS + across]);
    }
    if (more && down == DOWN - 1) load_weights(round + 1, held);
  }
}

void store_results() {
  UNROLLED(pass, PASSES) {
    int pixel = stored_pixel(pass);
    if (pixel < 0) continue;
    vec4 totals = vec4(0);
    UNROLLED(s, SLICES) {
      int at = (s * ROWS + first_row + pixel_of_pass(pass)) * PRODUCTS_PITCH + 4 * strip();
      vec4 some = uintBitsToFloat(uvec4(words[at], words[at + 1], words[at + 2], words[at + 3]));
      totals = s == 0 ? some : totals + some;
    }
    vec4 results = apply_epilogue(totals, preloaded, ahead[pass], column(), pixel, offset_of(pixel));
    store(advance(Address(target), offset_of(pixel), OUT_SIZE), 4 * OUT_SIZE, pack(results, vec4(0), OUT_TYPE));
  }
}

void locate() {
  uint own = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID, rest = group_index(), owner = gl_SubgroupID;
  lane = split(own, LANES);
  first_row = int(own) * AREA;
  first_column = split(rest, CEIL_DIV(OUTPUTS, COLUMNS)) * COLUMNS;
  rest = rest * PATCHES + own;
  has_patch = own < PATCHES && rest < count;
  rest = min(rest, count - 1u);
  out_x = split(rest, tiles_x) * TILE_W;
  out_y = split(rest, tiles_y) * TILE_H;
  in_start = int(rest) * IN_STEP * height * width + lane * VECTOR;
  first_pixel = (int(rest) * out_height + out_y) * out_width + out_x;
  slice = split(owner, SLICES);
  own_across = split(owner, ALL_ACROSS / ACROSS) * ACROSS;
  own_down = int(owner) * DOWN;
}

void main() {
  locate();
  if (EARLY) fetch();
  if (has_patch) compute_depthwise();
  if (!EARLY) fetch();
  barrier();
  UNROLLED(i, DOWN * ACROSS) products[i] = Sums(0.0);
  if (is_owner()) {
    [[dont_unroll]] for (int round = 0; round < ROUNDS - 1; round++) multiply(round, true);
    multiply(ROUNDS - 1, false);
  }
  barrier();
  if (is_owner()) UNROLLED(i, DOWN * ACROSS) {
    int row = slice * ROWS + (own_down + i / ACROSS) * FRAGMENT_M;
    int at = row * PRODUCTS_PITCH + (own_across + i % ACROSS) * FRAGMENT_N;
    coopMatStore(products[i], words, at, PRODUCTS_PITCH, BY_ROWS);
  }
  barrier();
  store_results();
}
