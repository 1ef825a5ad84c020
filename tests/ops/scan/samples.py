"""Samples for `cumsum`."""

from ops.samples import FIRST, T, along_one_dimension, large, samples_of

along_one_dimension(samples_of("cumsum", FIRST))
large("cumsum", T(2**31 - 1), 0)
large("cumsum", T(2**29, 3), 1)
