"""Samples for the check of a distribution's parameter, which copies valid values exactly."""

import math

import torch

from ops.samples import FIRST, FP16, FP32, T, large, samples_of

parameter = samples_of("_parameter", FIRST, exactly=lambda x, most: x.contiguous())
parameter("typical", T(9, 37, view=torch.sigmoid), 1.0)
parameter("ends", T(40, view=lambda x: x.clamp(0, 1)), 1.0, dtypes=FP32)
parameter("infinite", T(40, view=lambda x: 1 / x.relu()), math.inf, dtypes=FP16)
parameter("view", T(5, 7, offset=1, view=lambda x: x.abs_().mT), math.inf, dtypes=FP16)
parameter("empty", T(0, 3), 1.0, dtypes=FP32)

large("_parameter", T(2**31 - 1), 1.0)
