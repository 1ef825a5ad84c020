"""Samples for `_flip`. tests/device has the copies, casts and fills."""

import torch

from ops.samples import FIRST, FP32, HUGE_IMAGE, SIZES, T, large, samples_of

flip = samples_of("_flip", exactly=torch.flip)
flip("typical", T(2, 8, 3, 8), [3])
flip("several", T(2, 4, 3, 4), [0, -2], dtypes=FP32)
flip("everything", T(3, 5, offset=1), [0, 1], dtypes=SIZES, layouts=FIRST)
flip("gaps", T(4, 9, view=lambda x: x[:, 1::2]), [1], dtypes=FP32, layouts=FIRST)
flip("scalar", T(), [0], dtypes=FP32, layouts=FIRST)
large("_flip", HUGE_IMAGE, [1, 3])
