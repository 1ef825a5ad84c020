"""Random numbers, which the CPU's generator draws so that a seed gives the same ones on the device as on the CPU."""

from torch_vkops.ops.random import aten_draws, aten_parameters, multinomial
