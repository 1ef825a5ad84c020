"""Random sequences of the calls in the table, with views and in-place steps between them."""

import copy
import math

import torch
from calls import ENTRIES, GROUPS
from comparison import on_cpu
from compilers import Slot, perform
from draws import Draw, call
from support import moved
from torch.utils._pytree import tree_leaves

_STEPS = 12
_NOISE = 1e-5
# What the passes look for comes up more often than its share of the table.
_FUSED = "add add add mul sub relu relu6 silu gelu sigmoid conv2d conv2d depthwise linear addmm batch_norm clone copy"
_COMMON = [entry for name in _FUSED.split() for entry in ENTRIES if entry.name == name]


def _view(d, x):
    dim = d.randrange(x.dim())
    start = d.randrange(x.shape[dim])
    return d.one_of(
        call(torch.permute, x, d.sample(range(x.dim()), x.dim())),
        call(torch.narrow, x, dim, start, d.randint(1, x.shape[dim] - start)),
        call(torch.ops.aten.slice, x, dim, start, None, 2),
        call(torch.select, x, dim, start),
        call(torch.flatten, x, dim),
        call(torch.broadcast_to, x, [2, *x.shape]),
        call(torch.Tensor.contiguous, x),
        call(torch.Tensor.unfold, x, dim, min(2, x.shape[dim]), 2),
    )


class _ChainModule(torch.nn.Module):
    """Slots count from the start through the inputs and the buffers, and from the end through the results."""

    def __init__(self, chain, device):
        super().__init__()
        self.steps, self.outputs, self.is_input = chain.steps, chain.outputs, chain.is_input
        for index, leaf in enumerate(chain.leaves):
            if not chain.is_input[index]:
                self.register_buffer(f"leaf_{index}", moved(leaf, device))

    def forward(self, *inputs, disturb=None):
        given = list(inputs)
        leaves = [given.pop(0) if is_input else getattr(self, f"leaf_{i}") for i, is_input in enumerate(self.is_input)]
        results = []
        for step, rounds in self.steps:
            result = perform(step, leaves + results)
            result = result if isinstance(result, torch.Tensor) else result[0]
            if disturb and rounds and result.is_floating_point():
                disturb(result)
            results.insert(0, result)
        return [*((leaves + results)[index] for index in self.outputs), *inputs]


class Chain(Draw):
    """It is drawn step by step on the CPU. A step stays if the CPU takes it, and its result is moderate."""

    def __init__(self, seed):
        super().__init__(seed, [torch.float32], "small")
        self.leaves, self.is_input, self.steps = [], [], []
        self.live = {}  # the tensors that steps may take, by slot
        for _ in range(2):
            x = self.laid_out(self.values(self.shape(self.one_of(2, 4)), self.dtype), expand=False)
            self.live[self._leaf(x, True)] = x
        while len(self.steps) < _STEPS:
            self._extend()
        results = range(-len(self.steps), 0)
        taken = {leaf.index for (step, _) in self.steps for leaf in tree_leaves(step[1:]) if isinstance(leaf, Slot)}
        self.outputs = [index for index in results if index not in taken or self.random() < 0.15]
        self.inputs = [leaf for leaf, is_input in zip(self.leaves, self.is_input, strict=True) if is_input]

    def _leaf(self, tensor, is_input):
        self.leaves.append(copy.deepcopy(tensor))
        self.is_input.append(is_input)
        return len(self.leaves) - 1

    def input(self, least=0, most=8):
        fitting = [x for x in self.live.values() if least <= x.dim() <= most]
        if not fitting:
            return super().input(least, most)
        return fitting[-1] if self.random() < 0.7 else self.choice(fitting)

    def like(self, x, dtype=None):
        fitting = [y for y in self.live.values() if (y.shape, y.dtype) == (x.shape, dtype or self.dtype)]
        return self.choice(fitting) if fitting and self.flag() else super().like(x, dtype)

    def _extend(self):
        if self.random() < 0.25:
            return self._add(_view(self, self.input(1)), False)
        entry = self.choice(_COMMON if self.flag() else self.choice(list(GROUPS.values())))
        step = entry.build(self)
        results = on_cpu(step)
        if not results or not 0 < results[0].numel() < 5000 or not (results[0].float().abs() < 1e3).all():
            return None
        target = step.args[0]
        if self.random() < 0.35 and any(target is x for x in self.live.values()):
            in_place = step.writing(target, True)
            written = in_place and 0 not in target.stride() and on_cpu(copy.deepcopy(in_place))
            if written and torch.equal(written[0], results[0]):  # the CPU does not notice every overlap
                step = in_place
        return self._add(step, entry.terms is not None)

    def _add(self, step, rounds):
        known = {id(x): index for index, x in self.live.items()}
        slots = [Slot(known[id(x)] if id(x) in known else self._leaf(x, self.random() < 0.3)) for x in step.tensors]
        self.steps.append((tuple(step.given(slots)), rounds))
        result = tree_leaves(step.run())[0]
        if result.dtype == self.dtype:
            self.live[-len(self.steps)] = result

    def on(self, device):
        return _ChainModule(self, device)

    def tolerances(self):
        """For each result, from how far it moves on the CPU when every step that rounds is disturbed.

        Each disturbance is also tried reversed, so that a tie or a step of a function shows from either side.
        """

        def run(seed, size):
            generator = torch.Generator().manual_seed(seed)

            def disturb(x):
                noise = torch.randn(x.shape, generator=generator)
                x.add_((noise + noise.sign()) * (x.abs() + x.abs().mean() + 0.1) * size)

            return self.on("cpu")(*map(copy.deepcopy, self.inputs), disturb=disturb)

        runs = [run(0, 0.0), *(run(seed, size) for seed in range(3) for size in (_NOISE, -_NOISE))]
        moves = [torch.stack(results).double() for results in zip(*runs, strict=True)]
        return [10 * (move - move[0]).abs().nan_to_num(math.inf).max().item() for move in moves]

    def __str__(self):
        lines = [f"{i}: {call(None, x)}, input: {self.is_input[i]}" for i, x in enumerate(self.leaves)]
        for i, ((function, args, kwargs), _) in enumerate(self.steps):
            lines.append(f"{-i - 1}: {function.__name__} {args} {kwargs}")
        return "\n".join([*lines, f"outputs {self.outputs}"]).replace("Slot(index=", "(")
