// Applies a pointwise program to A on its way from registers to shared memory. A must be one matrix of kind ALONG_K,
// read at least four elements at a time. The program runs on "quads" of four, whose `inner` is k and `outer` the row.
layout(constant_id = 92) const bool PROLOGUE = false;

// The two hooks, which are as those of pointwise/epilogue.glsl.
Preloaded prologue_preload(const int inner) { return Preloaded(uvec4(0), uvec4(0)); }
vec4 prologue(const vec4 values, const Preloaded preloaded, const int inner, const int outer) { return values; }

const int PROLOGUE_CHUNKS = PROLOGUE ? a_share : 1, CHUNK_QUADS = a_chunk > 4 ? 2 : 1;
const bool ONE_DEPTH = IS_MULTIPLE(THREADS, a_line);  // all of an invocation's chunks are at the same k
uint prologue_row, prologue_depth;  // where the fetched step starts
Preloaded prologue_preloads[PROLOGUE_CHUNKS * CHUNK_QUADS];

uint depth_of_quad(int chunk, int quad) { return prologue_depth + a_place(chunk, 0).y + 4 * quad; }
int inner_at(uint depth) { return int(K_TAIL ? min(depth, uint(k - 4)) : depth); }

// Loads the operands that depend on k alone, so that they are in flight with the step that starts at k = `first`.
void fetch_prologue(uint first) {
  prologue_depth = first;
  UNROLLED(i, ONE_DEPTH ? 1 : PROLOGUE_CHUNKS) UNROLLED(quad, CHUNK_QUADS)
    prologue_preloads[i * CHUNK_QUADS + quad] = prologue_preload(inner_at(depth_of_quad(i, quad)));
}

// Replaces the fetched chunks of A with the program's results. Elements past k stay zero.
void apply_prologue() {
  UNROLLED(i, PROLOGUE_CHUNKS) {
    int row = int(min(prologue_row + a_place(i, 0).x, uint(m - 1)));
    vec4 results[2] = {vec4(0), vec4(0)};
    UNROLLED(quad, CHUNK_QUADS) {
      uint depth = depth_of_quad(i, quad);
      vec4 values = unpack4(a_held[i * PLANES + quad * (PLANES - 1)], PLANES == 1 ? quad : 0, TYPE);
      values = prologue(values, prologue_preloads[(ONE_DEPTH ? 0 : i) * CHUNK_QUADS + quad], inner_at(depth), row);
      if (!K_TAIL || depth < uint(k)) results[quad] = values;
    }
    UNROLLED(plane, PLANES) a_held[i * PLANES + plane] = pack(results[plane], results[1], TYPE);
  }
}
