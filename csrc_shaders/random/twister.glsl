// The state of a Mersenne Twister is a block of words, followed by how many of them have been used.
const int BLOCK = 624;

uint word_at(Address words, int index) { return load(advance(words, index, 4), 4).x; }
