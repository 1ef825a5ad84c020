// An invocation's depthwise sums, for VECTOR channels of a TILE_H x TILE_W patch of outputs, added in blocks of
// BLOCK_H x BLOCK_W taps (window positions). Within a block, each input is loaded once, AHEAD rows before it is used.
// The including file has the constants and push constants of depthwise.comp, and defines `store_row`.
const int SPAN_H = (TILE_H - 1) * STRIDE_H + (BLOCK_H - 1) * DILATION_H + 1;
const int SPAN_W = (TILE_W - 1) * STRIDE_W + (BLOCK_W - 1) * DILATION_W + 1;

vec4 sums[TILE_H * TILE_W];
uvec4 inputs[SPAN_H * SPAN_W];
int in_start;  // the offset of the first channel in the image's first pixel

void store_row(int y);

void load_row(int row, int top, int left) {
  bool row_inside = uint(top + row) < uint(height);
  Address at = advance(Address(source), in_start + ((top + row) * width + left) * IN_STEP, SIZE);
  UNROLLED(x, SPAN_W) {
    bool inside = row_inside && uint(left + x) < uint(width);
    inputs[row * SPAN_W + x] = inside ? load(advance(at, x * IN_STEP, SIZE), READ * SIZE) : uvec4(0);
  }
}

// Adds one block of taps to the sums. If it is the only block, also stores each row as soon as it is complete.
void add_block(Address taps_at, int top, int left) {
  UNROLLED(row, AHEAD < SPAN_H ? AHEAD : SPAN_H) load_row(row, top, left);
  vec4 taps[BLOCK_H * BLOCK_W];
  UNROLLED(t, BLOCK_H * BLOCK_W)
    taps[t] = unpack4(load(advance(taps_at, t / BLOCK_W * KERNEL_W + t % BLOCK_W, 4 * SIZE), VECTOR * SIZE), 0, TYPE);
  UNROLLED(row, SPAN_H) {
    if (row + AHEAD < SPAN_H) load_row(row + AHEAD, top, left);
    UNROLLED(ky, BLOCK_H) {
      int below = row - ky * DILATION_H, y = below / STRIDE_H;
      if (below >= 0 && y * STRIDE_H == below && y < TILE_H) {
        UNROLLED(x, TILE_W) UNROLLED(kx, BLOCK_W) {
          vec4 values = unpack4(inputs[row * SPAN_W + x * STRIDE_W + kx * DILATION_W], 0, TYPE);
          sums[y * TILE_W + x] += taps[ky * BLOCK_W + kx] * (READ == 1 ? values.xxxx : values);
        }
        if (ONE_BLOCK && ky == BLOCK_H - 1) store_row(y);
      }
    }
  }
}
