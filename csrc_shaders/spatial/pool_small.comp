// Max or average pooling of floats, for small windows, with an epilogue. Both tensors are (outer, height, width, lanes),
// where the lanes are the channels, or 1 if PLANAR. They are dense, but for the "pitch" from one pixel to the next.
// An invocation computes VECTOR channels of ROWS vertically adjacent results, and reads the input lines that they share
// once. ROWS is 1 if the windows skip any lines.
#version 460
#include "include/common.glsl"
#include "include/window.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int ROWS = 1;
layout(constant_id = 4) const bool MAXIMUM = false;
layout(constant_id = 5) const bool PLANAR = false;

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor vectors, out_width, strips;
  uint count;
  int height, width, out_height, pitch, out_pitch;
  float fixed_divisor;
};

#include "include/finish.glsl"
#include "spatial/mean.glsl"

const int SIZE = SIZE_OF(TYPE), PARTS = (VECTOR + 3) / 4, LINES = (ROWS - 1) * STRIDE_H + KERNEL_H;
const uint LOWEST = TYPE == FLOAT32 ? 0xFF800000u : TYPE == FLOAT16 ? 0xFC00FC00u : 0xFF80FF80u;

// A partial result. `max` may drop NaN, so max pooling also sums the magnitudes: that sum is NaN only if an element is,
// and costs less than testing each element.
struct Pool { vec4 sum, most; };

Pool joined(Pool a, Pool b) { return Pool(a.sum + b.sum, max(a.most, b.most)); }

void main() {
  uint outer = item_index();
  if (outer >= count) return;
  int lane = split(outer, vectors) * VECTOR;
  int out_x = split(outer, out_width), out_y = split(outer, strips) * ROWS;
  int left = out_x * STRIDE_W - PADDING_W, top = out_y * STRIDE_H - PADDING_H;
  Pool pools[ROWS][2];
  UNROLLED(line, LINES) {
    int y = top + line * DILATION_H, start = (int(outer) * height + clamp(y, 0, height - 1)) * width;
    Pool across[2];
    UNROLLED(tap, KERNEL_W) {
      int x = left + tap * DILATION_W;
      uvec4 bits = load(advance(Address(source), (start + clamp(x, 0, width - 1)) * pitch + lane, SIZE), VECTOR * SIZE);
      // Without dilation, a clamped position repeats another element of the window, which cannot change the maximum.
      bool repeats = MAXIMUM && DILATION_H == 1 && DILATION_W == 1;
      if (!repeats && (uint(y) >= uint(height) || uint(x) >= uint(width))) bits = uvec4(MAXIMUM ? LOWEST : 0u);
      UNROLLED(part, PARTS) {
        vec4 values = unpack4(bits, part, TYPE);
        Pool one = Pool(MAXIMUM ? abs(values) : values, values);
        across[part] = tap == 0 ? one : joined(across[part], one);
      }
    }
    UNROLLED(row, ROWS) UNROLLED(part, PARTS) {
      int tap = line - row * STRIDE_H;
      if (tap == 0) pools[row][part] = across[part];
      else if (tap > 0 && tap < KERNEL_H) pools[row][part] = joined(pools[row][part], across[part]);
    }
  }
  UNROLLED(row, ROWS) {
    vec4 results[2] = vec4[](vec4(0), vec4(0));
    float share = mean_share(ivec2(left, top + row * STRIDE_H));
    UNROLLED(part, PARTS) UNROLLED(i, 4) {
      float sum = pools[row][part].sum[i];
      results[part][i] = !MAXIMUM ? sum * share : is_nan(sum) ? sum : pools[row][part].most[i];
    }
    int pixel = (int(outer) * out_height + out_y + row) * int(out_width.x) + out_x;
    if (out_y + row < out_height) finish_at(results, PLANAR ? pixel : lane, PLANAR ? 0 : pixel, pixel * out_pitch + lane);
  }
}
