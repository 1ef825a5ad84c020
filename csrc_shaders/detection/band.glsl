// The layout of a band: up to 4,096 consecutive boxes, in blocks of 32. Its matrix has a word for each box and block,
// with a bit for each box of that block. The words of four boxes are adjacent, so that they load as one vector.

const int BLOCK = 32, BLOCKS = 128;

Address word_at(Address matrix, uint box, uint block) {
  return advance(matrix, int(((box >> 2) * uint(BLOCKS) + block) * 4u + (box & 3u)), 4);
}
