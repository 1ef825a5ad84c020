"""A usual job for each family, with the sizes along which it can grow."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.ops.pointwise import bytecode


class Job(NamedTuple):
    """`build(t, **sizes)` gives the operator's arguments, where `t(*shape)` makes a tensor."""

    operator: str
    sizes: dict[str, int]
    build: Callable[..., tuple]
    variant: str = ""
    squared: str = ""  # the axis with whose square the work grows, though the tensors do not

    def __str__(self):
        return f"{self.operator}-{self.variant}".strip("_-")

    def arguments(self, device, dtype, axis, factor):
        def tensor(*shape, dtype=dtype):
            return torch.zeros(shape, dtype=dtype, device=device)

        return self.build(tensor, **self.sizes | {axis: self.sizes[axis] * factor})

    def work(self, axis, factor):
        return factor**2 if axis == self.squared else factor


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


ROWS, IMAGE = {"m": 256, "n": 1024}, {"b": 4, "c": 32, "h": 56}
HEADS = {"b": 2, "h": 8, "s": 512, "d": 64}
ONE, TWO = [1, 1], [2, 2]
ADD = bytecode.encode([bytecode.Step("add", torch.float32, (0, 1))])

JOBS = [
    Job("_pointwise", ROWS, lambda t, m, n: ([t(m, n), t(n)], ADD, [], [0, 1])),
    Job("_flip", ROWS, lambda t, m, n: (t(n, m).T, [0])),
    Job("_cat", ROWS, lambda t, m, n: ([t(m, n), t(m, n)], 1)),
    Job("_band", ROWS, lambda t, m, n: (t(m, n), 0)),
    Job("_gather", ROWS, lambda t, m, n: (t(100, 1, n), [t(m, 1, dtype=torch.int64)])),
    Job("sum", ROWS, lambda t, m, n: (t(m, n), [1]), "rows"),
    Job("sum", ROWS, lambda t, m, n: (t(n, m), [0]), "columns"),
    Job("cumsum", ROWS, lambda t, m, n: (t(m, n), 1), "rows"),
    Job("cumsum", ROWS, lambda t, m, n: (t(n, m), 0), "columns"),
    Job("_reduce_pair", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), "var", [0, 2, 3], False, torch.float32)),
    Job("_softmax", ROWS, lambda t, m, n: (t(m, n), 1)),
    Job("_normalize", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), 8, t(c), t(c), 1e-5)),
    Job("local_response_norm", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), 5)),
    Job(
        "conv2d",
        IMAGE | {"o": 32, "k": 3},
        lambda t, b, c, h, o, k: (t(b, c, h, 56), t(o, c, k, 3), None, ONE, ONE, ONE),
    ),
    Job("conv2d", IMAGE, lambda t, b, c, h: (last(t(b, c, h, 56)), t(c, 1, 3, 3), None, ONE, ONE, ONE, c), "depthwise"),
    Job("_conv_transpose2d", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), t(c, 32, 4, 4), None, TWO, ONE, ONE, 1, ONE)),
    Job("_matmul", {"m": 512, "n": 512, "k": 2048}, lambda t, m, n, k: (t(m, k), t(k, n))),
    Job("_matmul", {"n": 1024, "k": 2048}, lambda t, n, k: (t(1, k), t(k, n)), "one_row"),
    Job("_attention", HEADS, lambda t, b, h, s, d: (t(b, h, s, d),) * 3, squared="s"),
    Job("_attention", HEADS, lambda t, b, h, s, d: (t(b, h, 1, d), t(b, h, s, d), t(b, h, s, d)), "one_query"),
    Job("_max_pool2d", IMAGE | {"k": 3}, lambda t, b, c, h, k: (t(b, c, h, 56), [k, 3], TWO, ONE, ONE)),
    Job("_adaptive_avg_pool2d", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), [5, 5])),
    Job("_pad", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), ONE + ONE, "reflect")),
    Job("_resize", IMAGE, lambda t, b, c, h: (t(b, c, h, 56), [2 * h, 112], "linear")),
]
