// The loader of a quantized B, in place of loader.glsl. It holds a step's weights and scales in registers as they are
// stored, and dequantizes them on their way to shared memory, B_VECTOR at a time. B is one matrix of kind ALONG_K, and
// its pitch is in bytes. Loads past k read `zeros`, and a scale of zero makes their weights zero.
#include "gemm/quantized.glsl"

layout(constant_id = 43) const int LOADED = 8;  // weights per load, a multiple of B_VECTOR

const bool b_along = true;
const int b_chunks = TILE_N * TILE_K / B_VECTOR;
const int LINE_LOADS = TILE_K / LOADED, TILE_LOADS = TILE_N * LINE_LOADS;
const int OWN_LOADS = (TILE_LOADS + THREADS - 1) / THREADS;

int b_starts[OWN_LOADS], b_groups[OWN_LOADS];  // the first byte and the first group of each load's row
uvec4 b_held[OWN_LOADS], b_scales[OWN_LOADS];

// Returns the (row, depth) in the tile of this invocation's load `i`.
uvec2 b_place(int i) {
  uvec2 at = uvec2(self / LINE_LOADS + i * (THREADS / LINE_LOADS), self % LINE_LOADS);
  if (!IS_MULTIPLE(THREADS, LINE_LOADS)) at = uvec2((self + i * THREADS) / LINE_LOADS, (self + i * THREADS) % LINE_LOADS);
  return uvec2(at.x, at.y * LOADED);
}

void b_locate(Address unused, int first_row, int rows, int pitch) {
  UNROLLED(i, OWN_LOADS) {
    uint row = min(uint(first_row) + shuffled(b_place(i).x), uint(rows - 1));
    b_starts[i] = int(row) * pitch;
    b_groups[i] = first_group(row);
  }
}

void b_fetch(uint first) {
  UNROLLED(i, OWN_LOADS) {
    uint depth = first + b_place(i).y;
    bool valid = !K_TAIL || depth < uint(k);
    Address at = advance(Address(b), b_starts[i] + byte_of(depth), 1);
    b_held[i] = load_weights(valid ? at : Address(zeros), depth, LOADED);
    b_scales[i] = load(valid ? scale_address(b_groups[i], depth) : Address(zeros), SCALE_BYTES);
  }
}

void b_stash() {
  UNROLLED(i, OWN_LOADS) {
    const int APART = IS_MULTIPLE(THREADS, 16 * LINE_LOADS) ? THREADS / LINE_LOADS : 0;  // rows between the loads
    uvec2 at = b_place(APART > 0 ? 0 : i);
    if ((i + 1) * THREADS <= TILE_LOADS || self + i * THREADS < TILE_LOADS)
      UNROLLED(which, LOADED / B_VECTOR) {
        uvec4 chunk = dequantized_chunk(b_held[i], which, b_scales[i], B_VECTOR, TYPE);
        put(true, at.x, i * APART, at.y + which * B_VECTOR, chunk);
      }
  }
}
