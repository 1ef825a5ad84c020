// The loader of one GEMM operand. core.glsl includes it once for each, with OPERAND to prefix its names.
// A tile is a number of lines, each contiguous in memory and cut into chunks. One or more loads, its pieces, fill a
// chunk. Rows past the end repeat the last row, since their results are dropped. Loads past k or in the padding read
// `zeros`, so that no load needs a branch.
#ifndef PLANES
#define PLANES 1  // 16-byte vectors in a chunk; see split.glsl
#endif
#define KIND OPERAND(kind)
#define VECTOR OPERAND(vector)
#define ALONG OPERAND(along)
#define CHUNK OPERAND(chunk)
#define LINE OPERAND(line)
#define CHUNKS OPERAND(chunks)
#define SHARE OPERAND(share)
#define PIECES OPERAND(pieces)

const int KIND = IS_B ? B_KIND : A_KIND, VECTOR = IS_B ? B_VECTOR : A_VECTOR;
const int OPERAND(rows) = IS_B ? TILE_N : TILE_M;
const bool ALONG = IS_MULTIPLE(KIND, 2);
const int CHUNK = CHUNK_OF(VECTOR), PIECES = CHUNK / VECTOR;
const int LINE = (ALONG ? TILE_K : OPERAND(rows)) / CHUNK;  // chunks per line
const int CHUNKS = OPERAND(rows) * TILE_K / CHUNK, SHARE = (CHUNKS + THREADS - 1) / THREADS;

// With the widest loads of cooperative matrices, each start includes its depth in the step, which saves arithmetic in
// the loop. With more loads it would take too many registers.
const bool OPERAND(wide) = CHUNK == 8 * PIECES / PLANES;

Address OPERAND(base);
int OPERAND(starts)[SHARE * PIECES], OPERAND(depth_stride);
#ifdef VOLUME
ivec3 OPERAND(corners)[SHARE * PIECES];  // the first (z, y, x) of each pixel's window
uint OPERAND(outside)[SHARE * PIECES];  // ten bits each for the window's columns, rows and planes in the padding
#else
ivec2 OPERAND(corners)[SHARE * PIECES];  // the top left of each pixel's window
uint OPERAND(outside)[SHARE * PIECES];  // bits 0 to 15: rows of the window in the padding; 16 to 31: columns
#endif
uvec4 OPERAND(held)[SHARE * PLANES];

// Returns the (row, depth) in the tile of one piece of this invocation's chunk `i`. The first formula for `at` lets the
// driver see what an invocation's chunks have in common.
uvec2 OPERAND(place)(int i, int piece) {
  uint line = self / LINE;
  // Eight neighbouring invocations store 16 bytes each at once. If lines are short, give them lines in different banks.
  if (CHUNK == 8 && LINE < 8 && IS_MULTIPLE(THREADS, 8 * LINE)) line = line & ~7u | line * LINE % 8 | self / 8 % LINE;
  uvec2 at = uvec2(line + i * (THREADS / LINE), self % LINE);
  if (!IS_MULTIPLE(THREADS, LINE)) at = uvec2((self + i * THREADS) / LINE, (self + i * THREADS) % LINE);
  if ((i + 1) * THREADS > CHUNKS) at.x = min(at.x, uint(CHUNKS / LINE - 1));
  at.y = at.y * CHUNK + piece * VECTOR;
  return ALONG ? at : at.yx;
}

// Computes where each of this invocation's loads starts, for the tile at `first_row`.
void OPERAND(locate)(Address base, int first_row, int rows, int pitch) {
  OPERAND(base) = base;
#ifdef VOLUME
  OPERAND(depth_stride) = ALONG ? 1 : KIND == NCHW ? pitch * height * width : pitch;
#else
  OPERAND(depth_stride) = ALONG ? 1 : KIND == NCHW ? height * width : pitch;
#endif
  UNROLLED(i, SHARE) UNROLLED(piece, PIECES) {
    int j = i * PIECES + piece;
    uint last = ALONG ? uint(rows - 1) : uint(rows - 1) / VECTOR * VECTOR;
    uvec2 at = OPERAND(place)(i, piece);
    uint row = min(uint(first_row) + (IS_B ? shuffled(at.x) : at.x), last);
    int depth = KIND < NHWC || ONE_TAP_A_STEP ? int(at.y) : 0;
    OPERAND(starts)[j] = OPERAND(wide) ? depth * OPERAND(depth_stride) : 0;
    if (KIND < NHWC) {
      OPERAND(starts)[j] += int(row) * (ALONG ? pitch : 1);
      continue;
    }
    uint pixel = uint(split(row, out_area));
#ifdef VOLUME
    int left = split(pixel, out_width) * STRIDE_W - PADDING_W, top = split(pixel, out_height) * STRIDE_H - PADDING_H;
    int front = int(pixel) * STRIDE_D - PADDING_D, corner = (front * height + top) * width + left;
    OPERAND(starts)[j] += int(row) * CHANNELS * pitch * height * width + corner * (ALONG ? CHANNELS : 1);
    OPERAND(corners)[j] = ivec3(front, top, left);
    uint outside = taps_outside(left, width, KERNEL_W, DILATION_W);
    outside |= taps_outside(top, height, KERNEL_H, DILATION_H) << 10;
    outside |= taps_outside(front, pitch, KERNEL_D, DILATION_D) << 20;
#else
    int left = split(pixel, out_width) * STRIDE_W - PADDING_W, top = int(pixel) * STRIDE_H - PADDING_H;
    OPERAND(starts)[j] += int(row) * CHANNELS * height * width + (top * width + left) * (ALONG ? CHANNELS : 1);
    OPERAND(corners)[j] = ivec2(top, left);
    uint outside = taps_outside(top, height, KERNEL_H, DILATION_H);
    outside |= taps_outside(left, width, KERNEL_W, DILATION_W) << 16;
#endif
    OPERAND(outside)[j] = outside;
  }
}

// Loads this invocation's chunks of the step that starts at k = `first` into registers.
void OPERAND(fetch)(uint first) {
  UNROLLED(i, SHARE) UNROLLED(piece, PIECES) {
    int j = i * PIECES + piece;
    uint depth = OPERAND(place)(i, piece).y;
    bool valid = !K_TAIL || first + depth < uint(k);
    int offset = int(first) * OPERAND(depth_stride);
    if (KIND >= NHWC) {
      uint y = ONE_TAP_A_STEP ? first : first + depth;
      int channel = split(y, GROUP_CHANNELS), x = split(y, KERNEL_W);
      if (!ONE_TAP_A_STEP) depth = 0u;
#ifdef VOLUME
      uint z = y;
      y = uint(split(z, KERNEL_H));
      ivec3 tap = ivec3(int(z) * DILATION_D, int(y) * DILATION_H, x * DILATION_W);
      offset = ((tap.x * height + tap.y) * width + tap.z) * (ALONG ? CHANNELS : 1) + channel * OPERAND(depth_stride);
      uvec3 sizes = uvec3(IS_B ? b_pitch : a_pitch, height, width);
      bool inside = MASKED ? (OPERAND(outside)[j] & (1u << x | 0x400u << y | 0x100000u << (z & 15u))) == 0u
                           : all(lessThan(uvec3(OPERAND(corners)[j] + tap), sizes));
#else
      ivec2 tap = ivec2(int(y) * DILATION_H, x * DILATION_W);
      offset = (tap.x * width + tap.y) * (ALONG ? CHANNELS : 1) + channel * OPERAND(depth_stride);
      bool inside = MASKED ? (OPERAND(outside)[j] & (1u << (y & 15u) | 0x10000u << x)) == 0u
                           : all(lessThan(uvec2(OPERAND(corners)[j] + tap), uvec2(height, width)));
#endif
      valid = valid && (!PADDED || inside);
    }
    int start = OPERAND(starts)[j] + (OPERAND(wide) ? 0 : int(depth) * OPERAND(depth_stride));
    Address at = advance(OPERAND(base), start + offset, SIZE);
    // A matrix's offset is the same for every load, which saves the registers that large tiles are short of. Smaller
    // ones lose by it, and an image's offset may be out of range until its start is added.
    if (OPERAND(wide)) if (KIND < NHWC) if (TILE_M * TILE_N >= 128 * 128) at = advance(advance(OPERAND(base), offset, SIZE), start, SIZE);
    uvec4 bits = load(valid ? at : Address(zeros), VECTOR * SIZE);
    int word = j * PLANES / PIECES, item = piece - piece * PLANES / PIECES * (PIECES / PLANES);
    if (item == 0) OPERAND(held)[word] = bits;
    else set_item(OPERAND(held)[word], item, VECTOR * SIZE, bits);
  }
}

// Moves the fetched chunks to shared memory.
void OPERAND(stash)() {
  UNROLLED(i, SHARE) {
    const int APART = IS_MULTIPLE(THREADS, 16 * LINE) ? THREADS / LINE : 0;  // the lines between an invocation's chunks
    int down = ALONG ? i * APART : 0;
    uvec2 at = OPERAND(place)(down > 0 ? 0 : i, 0);
    if ((i + 1) * THREADS <= CHUNKS || self + i * THREADS < CHUNKS) {
#if PLANES == 2
      put_split(IS_B, at.x, down, at.y, OPERAND(held)[2 * i], OPERAND(held)[2 * i + 1]);
#else
      put(IS_B, at.x, down, at.y, OPERAND(held)[i]);
#endif
    }
  }
}

#undef OPERAND
#undef IS_B
#undef KIND
#undef VECTOR
#undef ALONG
#undef CHUNK
#undef LINE
#undef CHUNKS
#undef SHARE
#undef PIECES
