// The tiled GEMM behind matmuls and convolutions: result[b, m, n] = sum over k of A[b, m, k] * B[b, n, k].
// A workgroup computes a TILE_M x TILE_N tile, in steps of TILE_K. Two loaders put one step of each operand in shared
// memory, and fetch the next into registers while that step is multiplied.
//
// The result always has stride 1 along n, so a convolution's image is A for NHWC and B for NCHW. A convolution's groups
// are the batches, and its k is (y, x, channel). A "tap" is one position (y, x) in the window.
// With VOLUME the image also has planes: k is (z, y, x, channel), `out_area` counts the pixels of all the result's
// planes, and the image's pitch, which it has no other use for, is its number of planes.
//
// With PATCH, the three taps in a row of the window share one tile of A, which each reads one row further down. A's rows
// are then the pixels of an image that has a column of zeros before each line, and `out_width` and `out_area` count
// that column. Its results are dropped, as are those of a tile's last two rows.
//
// The including file defines CHUNK_OF, `put` and `shuffled`, runs the loop over k, and stores its sums at `place_of`.
#include "include/window.glsl"

// An operand's memory layout, as `Kind` in ops/gemm/gemm.py. The even kinds have stride 1 along k.
const int ALONG_K = 0, ACROSS_K = 1, NHWC = 2, NCHW = 3;

layout(constant_id = 1) const int TILE_M = 64;
layout(constant_id = 2) const int TILE_N = 64;
layout(constant_id = 3) const int TILE_K = 16;
layout(constant_id = 5) const int A_KIND = ALONG_K;
layout(constant_id = 6) const int B_KIND = ALONG_K;
layout(constant_id = 7) const int A_VECTOR = 4;  // elements per load
layout(constant_id = 8) const int B_VECTOR = 4;
layout(constant_id = 9) const int OUT_KIND = ALONG_K;  // NHWC, NCHW, or else contiguous matrices
layout(constant_id = 10) const bool K_TAIL = true;  // k is not a multiple of TILE_K
layout(constant_id = 11) const int GROUP_CHANNELS = 1;  // the image's channels per group
layout(constant_id = 12) const int CHANNELS = 1;  // of the image, or for NHWC, of the wider one that it is a slice of
layout(constant_id = 13) const bool PATCH = false;
layout(constant_id = 14) const bool BATCHED = true;  // false promises one batch, which saves a slow division

layout(push_constant) uniform Arguments {
  Source a, b, zeros;
#ifdef QUANTIZED
  Source scales;
#endif
  Target target;
  Divisor out_width, out_area;
#ifdef VOLUME
  Divisor out_height;
#endif
  int m, n, k, batches, splits;
  int a_pitch, b_pitch, a_batch_stride, b_batch_stride;
  int height, width;
  uint sharers_multiplier;  // of a Divisor: see `job_at`. Push constants are scarce, so its size is computed there
  uint workgroups;  // in the whole launch, which may be run as several smaller grids
};

#include "gemm/epilogue.glsl"

#ifdef VOLUME
const int TAPS = KERNEL_D * KERNEL_H * KERNEL_W;
const bool ONE_TAP_A_STEP = IS_MULTIPLE(GROUP_CHANNELS, TILE_K);
const bool PADDED = PADDING_D > 0 || PADDING_H > 0 || PADDING_W > 0;
const bool MASKED = KERNEL_D <= 10 && KERNEL_H <= 10 && KERNEL_W <= 10;
#else
const int TAPS = KERNEL_H * KERNEL_W;
const bool ONE_TAP_A_STEP = IS_MULTIPLE(GROUP_CHANNELS, TILE_K);
const bool PADDED = PADDING_H > 0 || PADDING_W > 0;
const bool MASKED = KERNEL_H <= 16 && KERNEL_W <= 16;  // a bit for each row and column of the window fits in a word
#endif

const int SHARING = PATCH ? 3 : 1;  // steps that use the same tile of A
const int TILE_RESULTS = TILE_M + 1 - SHARING;  // the rows of a tile that give results

uint self;  // this invocation's number in the workgroup

// A job is one tile of the result, or one `part` of its sums if k is split. `step` to `last` are its remaining steps.
struct Job {
  int batch, part, row, column;
  uint step, last;
};

// Writes a chunk of an operand's tile to shared memory, given the position of its first element. Its row is
// `row + down`, where `down` is a constant multiple of 16. Apart from it, an invocation's chunks share one address.
void put(bool is_b, uint row, int down, uint depth, uvec4 chunk);
// Returns which of the tile's rows of B to load as row `row`.
uint shuffled(uint row);

// Returns a bit for each of a window's `taps` along one axis, which is set if that tap is outside the image.
uint taps_outside(int first, int size, int taps, int dilation) {
  uint before = uint(max(-first, 0) + dilation - 1) / dilation;
  uint within = uint(max(size - first, 0) + dilation - 1) / dilation;
  uint every = (1u << min(taps, 16)) - 1;
  return every & (~(~0u << min(before, 16u)) | ~0u << min(within, 16u));
}

#define OPERAND(name) a_##name
#define IS_B false
#include "gemm/loader.glsl"
#ifdef QUANTIZED
#include "gemm/quantized_loader.glsl"
#else
#define OPERAND(name) b_##name
#define IS_B true
#include "gemm/loader.glsl"
#endif
#include "gemm/prologue.glsl"

int rows_of_a() { return PATCH ? m + m / width + 1 : m; }

// Decodes a job's index. Consecutive jobs share a tile of the image. An index past the end gives batch >= batches.
Job job_at(uint index) {
  Job job;
  uint tiles_m = (uint(rows_of_a()) + TILE_RESULTS - 1) / TILE_RESULTS, tiles_n = (uint(n) + TILE_N - 1) / TILE_N;
  uint images = OUT_KIND == NCHW ? tiles_n : tiles_m, sharers = OUT_KIND == NCHW ? tiles_m : tiles_n;
  int sharer = split(index, Divisor(sharers, sharers_multiplier)), image;
  if (BATCHED || PARTIAL) image = split(index, int(images));
  else {
    image = int(min(index, images - 1));
    index = index < images ? 0 : 1;
  }
  job.row = OUT_KIND == NCHW ? sharer * TILE_M : image * TILE_RESULTS;
  job.column = (OUT_KIND == NCHW ? image : sharer) * TILE_N;
  job.part = PARTIAL ? split(index, splits) : 0;
  job.batch = int(index);
  uint steps = (uint(k) + TILE_K - 1) / TILE_K;
  uint share = PARTIAL ? (steps / SHARING + splits - 1) / splits * SHARING : steps;
  job.step = uint(job.part) * share;
  job.last = min(job.step + share, steps) - 1;
  return job;
}

// Loads one step of both operands into registers. All taps of a block of channels come before the next block, so that
// the image is read again from the nearest cache.
void fetch(uint step, bool with_a) {
  uint first = ONE_TAP_A_STEP && TAPS > 1 ? step % TAPS * GROUP_CHANNELS + step / TAPS * TILE_K : step * TILE_K;
  if (with_a) a_fetch(first);
  b_fetch(first);
  if (PROLOGUE) fetch_prologue(first);
}

// Moves the fetched step from registers to shared memory.
void stash(bool with_a) {
  if (PROLOGUE) apply_prologue();
  if (with_a) a_stash();
  b_stash();
}

// Points the loaders at a job and fetches its first step.
void start(Job job) {
  int batch = min(job.batch, batches - 1);
  a_locate(advance(Address(a), batch * a_batch_stride, SIZE), job.row, rows_of_a(), a_pitch);
  b_locate(advance(Address(b), batch * b_batch_stride, SIZE), job.column, n, b_pitch);
  prologue_row = uint(job.row);
  fetch(job.step, true);
}

// What is the same in every row for the OUT_VECTOR results from column `first`.
struct Column {
  int first, offset, inner;
  Preloaded preloaded;
};

Column locate_column(Job job, int column_in_tile) {
  int first = job.column + column_in_tile, at = int(min(uint(first), uint(n - OUT_VECTOR)));
  int inner = (OUT_KIND == NHWC ? job.batch * n : 0) + at, offset = job.batch * (OUT_KIND == NHWC ? n : m * n) + at;
  if (OUT_KIND == NCHW) {
    uint image = uint(at);
    int pixel = split(image, out_area);
    offset = (int(image) * batches + job.batch) * m * int(out_area.x) + pixel;
  }
  return Column(first, offset, inner, preload(inner));
}

Place place_of(Job job, int row_in_tile, Column column) {
  uint own = uint(job.row + row_in_tile);
  bool inside = true;
  if (PATCH) {
    int x = split(own, out_width);
    inside = x < width && row_in_tile < TILE_RESULTS;
    own = own * width + x;
  }
  inside = inside && own < uint(m);
  int row = inside ? int(own) : 0;
  int at = row * (OUT_KIND == NCHW ? int(out_area.x) : OUT_KIND == NHWC ? batches * n : n) + column.offset;
  return Place(at, OUT_KIND == NHWC ? row : job.batch * m + row, column.inner, inside && uint(column.first) < uint(n));
}

// An invocation stores "strips" of STRIP adjacent columns. `locate_strip` chooses the columns.
const int STRIP = 4;
Column strip[STRIP];

void locate_strip(Job job, int column) {
  UNROLLED(v, STRIP / OUT_VECTOR) strip[v] = locate_column(job, column + v * OUT_VECTOR);
}

// Starts to load an operand of the epilogue for a row of the strip. A driver leaves each load just before its use,
// where the wait for memory would come once for every row.
uvec4 fetch_strip(Job job, int row_in_tile) { return operand_at(place_of(job, row_in_tile, strip[0])); }

// Stores one row of the strip, skipping anything outside the result. `ahead` is from `fetch_strip`.
void store_strip(Job job, int row_in_tile, vec4 sums, uvec4 ahead) {
  UNROLLED(v, STRIP / OUT_VECTOR) {
    vec4 some = vec4(0);
    UNROLLED(i, OUT_VECTOR) some[i] = sums[v * OUT_VECTOR + i];
    Place place = place_of(job, row_in_tile, strip[v]);
    store_sums(place, some, strip[v].preloaded, v == 0 ? ahead : operand_at(place), job.part, batches * m * n);
  }
}
