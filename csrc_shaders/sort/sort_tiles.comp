// Cuts rows into pieces of 2^`shift` records, sorts each stably in shared memory, and writes its first `keep`.
// A tile holds one piece of a long row, or many short rows. Each invocation sorts its own records, and those runs are
// then merged in pairs. Only the first `keep` of a run are merged, since no later one can be among the piece's first.
#version 460
#include "include/common.glsl"

layout(constant_id = 3) const bool RESUMED = false;  // read records, and not the source's elements

layout(push_constant) uniform Arguments {
  Source source, keys, indices;
  Target target, target_indices;
  Divisor inner, pieces;  // pieces in a row
  uint count;             // pieces in all
  int source_length, length, target_length;  // of a row of the source, of what is read, and of what is written
  int shift, keep;
  uint descending;
};

#include "sort/records.glsl"

const uint SIGN = 0x80000000u;
const uint INFINITE = TYPE == FLOAT16 ? 0x7C000000u : WIDE ? 0x7FF00000u : 0x7F800000u;

// Returns a key, high word first, that orders as PyTorch does: zeros are equal, and NaNs are equal and greatest.
uvec2 key_of(uvec2 bits) {
  uvec2 key = WIDE ? bits.yx : uvec2(bits.x << 8 * (KEY_SIZE - SIZE), 0);
  if (KIND_OF(TYPE) == SIGNED) key.x ^= SIGN;
  if (IS_FLOATING(TYPE)) {
    uint size = key.x & ~SIGN | min(key.y, 1u);
    key = size > INFINITE ? uvec2(~0u) : size != 0u && key.x >= SIGN ? ~key : uvec2(key.x | SIGN, key.y);
  }
  return key ^ (descending != 0u ? ~0u : 0u);
}

// Finds a slot's row and piece. Returns its position in the piece, or -1 if the row has no record for it.
int locate(int slot, out uint row, out int piece) {
  row = group_index() * uint(TILE >> shift) + uint(slot >> shift);
  bool live = row < count;
  row = live ? row : 0u;
  piece = split(row, pieces);
  int position = slot & (1 << shift) - 1;
  return live && position < length - (piece << shift) ? position : -1;
}

void main() {
  uint row;
  int piece, own = int(gl_LocalInvocationID.x) * ITEMS;
  UNROLLED(i, ITEMS) {
    int position = locate(striped(i), row, piece), at = (piece << shift) + max(position, 0);
    Record record;
    if (RESUMED) record = load_record(int(row) * length + at);
    else record = Record(key_of(load(advance(Address(source), element_at(row, at, length), SIZE), SIZE).xy), at);
    held[i] = position < 0 ? Record(~0u) : record;  // the padding stays last, since the sort is stable
  }
  UNROLLED(i, ITEMS) put(striped(i), held[i]);
  barrier();

  UNROLLED(i, ITEMS) held[i] = get(own + i);
  UNROLLED(pass, ITEMS) UNROLLED(i, ITEMS - 1) if ((i + pass & 1) == 0) {
    Record a = held[i], b = held[i + 1];
    held[i] = precedes(b, a) ? b : a;
    held[i + 1] = precedes(b, a) ? a : b;
  }
  UNROLLED(i, ITEMS) put(own + i, held[i]);
  barrier();

  for (int run = ITEMS; run < 1 << shift; run *= 2) {
    int first = own & 2 * run - 1, start = own - first;
    if (first < keep) merge(start, min(run, keep), start + run, min(run, keep), first);
    barrier();
    if (first < keep) UNROLLED(i, ITEMS) put(own + i, held[i]);
    barrier();
  }

  ivec2 places[ITEMS];
  UNROLLED(i, ITEMS) {
    int position = locate(striped(i), row, piece);
    places[i] = ivec2(row, position >= 0 && position < keep ? piece * keep + position : -1);
  }
  write_tile(places);
}
