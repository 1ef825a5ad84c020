// The layout of a table of exact sums, in which the order of atomic additions cannot show.
// A sum is an integer in base 2^32, lowest digit first. Its digits are signed, so that a change of sign carries nothing
// into the higher ones. For floats it counts units of 2^UNIT, and has room for 2^31 of the largest fp32.

const int UNIT = -155;  // any lower would do. With this one, a term from 1/16 to 16 changes only one digit
const int DIGITS = INTEGER ? 2 : 10;
const int ENTRY_SIZE = INTEGER ? 8 : 48;  // in bytes. A float's digits are followed by a word of flags
const uint ABOVE = 1u, BELOW = 2u;        // the flags for the two infinities. NaN is both
