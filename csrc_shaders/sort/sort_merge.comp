// Merges each row's sorted runs of `run` records in pairs, stably, and writes the first `keep` of each pair.
// A workgroup makes one tile of a pair's result. It searches for the part of each run that belongs there (the merge
// path), and merges those two parts in shared memory.
#version 460
#include "include/common.glsl"

layout(push_constant) uniform Arguments {
  Source source, keys, indices;
  Target target, target_indices;
  Divisor inner, tiles, pairs;  // tiles in a pair's result, and pairs in a row
  uint count;                   // tiles in all
  int source_length, length, target_length;  // of a row of the source, of what is read, and of what is written
  int run, keep;
};

#include "sort/records.glsl"

const int BITS = 5, PROBES = 1 << BITS, ROUNDS = 7;  // a workgroup has at least 2 * PROBES invocations
shared int passed[2 * ROUNDS];

// Returns how many of the first `ends.x` merged records, and of the first `ends.y`, come from run `a`.
// Each search makes PROBES probes at a time, because a binary search would wait for memory five times as often.
ivec2 taken_from_a(int a, int a_length, int b, int b_length, ivec2 ends) {
  int self = int(gl_LocalInvocationID.x), probe = self & PROBES - 1, side = self >> BITS;
  if (self < 2 * ROUNDS) passed[self] = 0;
  barrier();
  ivec2 lows = max(ends - b_length, 0);
  int end = side == 0 ? ends.x : ends.y, high = min(end, a_length);
  for (int round = findMSB(run) / BITS; round >= 0; round--) {
    int low = side == 0 ? lows.x : lows.y, shift = round * BITS;
    if (side < 2 && probe < high - low >> shift) {
      int at = low + (probe + 1 << shift) - 1;
      if (!precedes(load_record(b + (end - 1 - at)), load_record(a + at))) atomicAdd(passed[2 * round + side], 1);
    }
    barrier();
    lows += ivec2(passed[2 * round], passed[2 * round + 1]) << shift;
  }
  return lows;
}

void main() {
  uint row = group_index();
  if (row >= count) return;
  int first = split(row, tiles) * TILE, pair = split(row, pairs), start = 2 * pair * run;
  int a_length = min(run, length - start), b_length = min(run, length - start - a_length);
  int made = min(min(a_length + b_length, keep) - first, TILE);
  if (made <= 0) return;
  int a = int(row) * length + start, b = a + a_length;
  ivec2 taken = taken_from_a(a, a_length, b, b_length, ivec2(first, first + made));
  int from_a = taken.y - taken.x, own = int(gl_LocalInvocationID.x) * ITEMS;

  UNROLLED(i, ITEMS) {
    int slot = min(striped(i), made - 1);
    held[i] = load_record(slot < from_a ? a + taken.x + slot : b + (first + slot - taken.y));
  }
  UNROLLED(i, ITEMS) put(striped(i), held[i]);
  barrier();
  merge(0, from_a, from_a, made - from_a, min(own, made));
  barrier();
  UNROLLED(i, ITEMS) put(own + i, held[i]);
  barrier();

  ivec2 places[ITEMS];
  UNROLLED(i, ITEMS) places[i] = ivec2(row, striped(i) < made ? pair * keep + first + striped(i) : -1);
  write_tile(places);
}
