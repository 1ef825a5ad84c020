"""Softmax and the normalisation layers."""

from torch_vkops.ops.norm import aten, aten_batch_norm, local_response_norm, rms_norm
