// Adds up each run of rows that have the same key, given their sorted records, and adds that sum to the target.
// An invocation sums VECTOR adjacent elements of each row in a run.
//
// Long runs are summed as trees. A block of level n is an aligned 16^n records, and earlier launches, with PARTIAL,
// have summed each block that lies within one run. A run is then covered by the largest blocks that fit, which are few.
#version 460
#include "include/common.glsl"
#include "data/accumulate.glsl"

layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool PARTIAL = false;  // sum the blocks of level `levels` + 1; the target is `partials`

layout(push_constant) uniform Arguments {
  Source source, keys, origins, partials;
  Target target;
  Divisor vectors, lines;  // a row is `lines` lines of `vectors` vectors
  ivec2 vector_strides, line_strides;  // in the target, and in the source
  uvec2 alpha;
  uint count;
  int records, levels;  // `partials` has the blocks of levels 1 to `levels`, one level after another
};

const int BITS = 4, SUM_SIZE = INTEGER ? 8 : 4;

int word_at(Address words, int index) { return int(load(advance(words, index, 4), 4).x); }

// Whether the block of `level` that starts at record `first` ends within the run of `key`.
bool fits(int first, int level, int key) {
  int size = 1 << BITS * level;
  return size <= records - first && word_at(Address(keys), first + size - 1) == key;
}

// Returns the offset in `partials` of the block of `level` that starts at record `first`.
int block_at(int first, int level) {
  int block = first >> BITS * level;
  for (int lower = 1; lower < level; lower++) block += records >> BITS * lower;
  return block * int(lines.x * vectors.x) * VECTOR;
}

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int vector = split(rest, vectors), line = split(rest, lines), column = (line * int(vectors.x) + vector) * VECTOR;
  ivec2 offsets = vector * vector_strides + line * line_strides;
  int first = int(rest) << (PARTIAL ? BITS * (levels + 1) : 0), key = word_at(Address(keys), first);
  int end = PARTIAL ? first + (1 << BITS * (levels + 1)) : records;
  int other = word_at(Address(keys), PARTIAL ? end - 1 : max(first - 1, 0));
  if (key < 0 || (PARTIAL ? other != key : other == key && first > 0)) return;

  Address to = advance(Address(target), PARTIAL ? 0 : key + offsets.x, SIZE);
  uvec4 old = PARTIAL ? uvec4(0) : load(to, VECTOR * SIZE);
  Sum sums[VECTOR];
  UNROLLED(v, VECTOR) sums[v] = Sum(0);
  int at = first;
  do {
    int level = at == 0 ? levels : min(findLSB(at) / BITS, levels);
    while (level > 0 && !fits(at, level, key)) level--;
    if (level == 0) {
      uvec4 bits = load(advance(Address(source), word_at(Address(origins), at) + offsets.y, SIZE), VECTOR * SIZE);
      UNROLLED(v, VECTOR) sums[v] = add(sums[v], term(bits, v));
    } else {
      Address from = advance(Address(partials), block_at(at, level) + column, SUM_SIZE);
      UNROLLED(v, VECTOR) sums[v] = add(sums[v], load(advance(from, v, SUM_SIZE), SUM_SIZE).xy);
    }
    at += 1 << BITS * level;
  } while (at < end && word_at(Address(keys), at) == key);

  if (PARTIAL) {
    to = advance(to, block_at(first, levels + 1) + column, SUM_SIZE);
    UNROLLED(v, VECTOR) store(advance(to, v, SUM_SIZE), SUM_SIZE, uvec4(sums[v], 0, 0));
    return;
  }
  uvec4 packed = uvec4(0);
  UNROLLED(v, VECTOR) set_item(packed, v, SIZE, updated(term(old, v), sums[v], alpha));
  store(to, VECTOR * SIZE, packed);
}
