// Continues a Mersenne Twister (MT19937), in one workgroup. The target gets the state's block of words and then `blocks`
// more, untempered. A word depends on the one LANES before it, so a lane makes up to three with no barrier between them.
#version 460
#include "include/common.glsl"
#include "random/twister.glsl"

layout(push_constant) uniform Arguments {
  Source state;
  Target target;
  int blocks;
};

const int SHIFT = 397, LANES = BLOCK - SHIFT;  // THREADS is at least half of LANES

shared uint recent[2 * BLOCK];  // even blocks, then odd ones

uint twisted(uint word, uint next) {
  uint joined = word & 0x80000000u | next & 0x7FFFFFFFu;
  return joined >> 1 ^ (joined & 1u) * 0x9908B0DFu;
}

void put(int block, int index, uint word) {
  recent[(block & 1) * BLOCK + index] = word;
  store(advance(Address(target), block * BLOCK + index, 4), 4, uvec4(word));
}

void make(int block, int lane) {
  if (lane >= LANES) return;
  int old = (~block & 1) * BLOCK, at = old + lane;
  uint first = recent[at + SHIFT] ^ twisted(recent[at], recent[at + 1]);
  uint second = first ^ twisted(recent[at + LANES], recent[at + LANES + 1]);
  int last = min(lane + 2 * LANES, BLOCK - 1);
  uint wrapped = recent[old + SHIFT] ^ twisted(recent[old], recent[old + 1]), next = recent[old + min(last + 1, BLOCK - 1)];
  uint third = second ^ twisted(recent[old + last], last + 1 < BLOCK ? next : wrapped);
  put(block, lane, first);
  put(block, lane + LANES, second);
  if (lane + 2 * LANES < BLOCK) put(block, last, third);
}

void main() {
  int self = int(gl_LocalInvocationID.x);
  for (int index = self; index < BLOCK; index += THREADS) put(0, index, word_at(Address(state), index));
  [[dont_unroll]] for (int block = 1; block <= blocks; block++) {
    barrier();
    make(block, self);
    if (THREADS < LANES) make(block, self + THREADS);
  }
}
