"""Samples for choosing categories, given the noise."""

import torch

from ops.samples import FIRST, FP32, T, large, samples_of


def multinomial_oracle(input, noise, count, replacement=False):
    if not replacement:
        return (-input / noise).argsort(stable=True)[..., :count].contiguous()
    shares = input.double().cumsum(-1) / input.double().sum(-1, keepdim=True)
    return (shares[..., None, :] <= noise.double()[..., None] / 2**53).sum(-1)


def probabilities(*shape):
    return T(*shape, view=torch.relu)


def exponential(*shape):
    return T(*shape, view=torch.Tensor.exponential_)


def uniform(*shape):
    return T(*shape, dtype=torch.int64, view=lambda x: x.remainder_(2**53))


choose = samples_of("_multinomial", FIRST, exactly=multinomial_oracle)
choose("typical", probabilities(3, 100), exponential(3, 100), 1)
choose("several", probabilities(100), exponential(100), 20)
choose("long_rows", probabilities(2, 20011), exponential(2, 20011), 3)
choose("transposed", T(37, 3, view=lambda x: x.abs().mT), exponential(3, 37), 2, dtypes=FP32)
choose("replacement", probabilities(3, 100), uniform(3, 301), 301, True)
choose("long_replacement", T(2, 20011, view=lambda x: (9 * x).exp()), uniform(2, 50), 50, True, dtypes=FP32)
ends = T(view=lambda _: torch.tensor([0, 2**53 - 2**10]))
choose("zeros_at_the_ends", T(view=lambda x: x.new_tensor([0, 0, 3, 1, 0])), ends, 2, True, dtypes=FP32)
choose("no_rows", probabilities(0, 5), exponential(0, 5), 2, dtypes=FP32)

large("_multinomial", T(127, 2**24), T(127, 2**24), 1)
large("_multinomial", T(127, 2**24), T(127, 2**24, dtype=torch.int64), 2**24, True)
