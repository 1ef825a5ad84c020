"""Small drawn modules do to their results, their callers' tensors and their own state just what eager mode does."""

import itertools
import random
import warnings

import pytest
import torch
from front_ends import both, dynamo, places
from support import first_and_exhaustive
from torch import nn

_CALLS, _STEPS = 4, 9
# `a` and `b` are tensors that the module has so far. `rank` is the number of dimensions of `a`.
VALUES = [
    *("{a} * 2", "{a} + {b}", "{a}.relu()", "{a}.clone()", "{a}.sum(-1, keepdim=True)", "{a}.cumsum(0)"),
    *("{a} @ self.weight", "{a} * (self.scale + 1)", "torch.cat([{a}, {b}])", "torch.ones_like({a})"),
]
ALIASES = [
    *(
        "{a}.detach()",
        "{a}[...]",
        "{a}.data",
        "{a}.float()",
        "{a}.contiguous()",
        "{a}.to(memory_format=torch.contiguous_format)",
        "{a}.reshape(-1)",
        "{a}.flatten()",
    ),
    *("{a}.view(-1)", "{a}.view(2, -1)", "{a}.transpose(0, -1)", "{a}[0]", "{a}[..., 1:]", "{a}[::2]", "{a}[None]"),
    *("{a}.unbind()[-1]", "{a}.chunk(2, -1)[0]", "{a}.expand(2, *{a}.shape)", "{a}.diagonal()"),
    *("{a}.view_as({a})", "{a}.as_strided((2,), (1,))", "{a}.mT.contiguous()"),
]
WRITES = [
    *("{a}.add_(1)", "{a}.mul_({b}.sign())", "{a}.relu_()", "{a}.copy_({b} + 1)", "{a}[0].zero_()", "{a}.neg_()"),
    *("torch.add({b}.clone(), 1, out={a})", "torch.mul({b}, 2, out={a}.new_empty(0))"),
]
RESHAPES = [
    *("{a}.transpose_(0, -1)", "{a}.unsqueeze_(0)", "{a}.squeeze_()", "{a}.resize_(2).fill_(4)"),
    *("{a}.resize_(3, 3, 4).fill_(3)", "{a}.set_({b})"),
]
UPDATES = [
    *(
        "self.state += {a} * 1",
        "self.state.copy_({a} * 1)",
        "self.state = self.state + {a}",
        "self.state.data = {a} * 1",
    ),
    *("self.state = {a}", "self.inner.state = self.inner.state - {a}", "self.inner.state.sub_(1)"),
]
LAYOUTS = [
    lambda memory: memory[:16].view(4, 4),
    lambda memory: memory[:16].view(4, 4).t(),
    lambda memory: memory[3:19].view(4, 4),
    lambda memory: memory[:32].view(4, 8)[:, ::2],
    lambda memory: memory[8:32].view(6, 4)[1:5].t(),
]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4).roll(1, 0))
        self.register_buffer("scale", torch.arange(16.0).view(4, 4) % 3)
        self.register_buffer("state", torch.arange(16.0).view(4, 4) % 5)
        self.inner = nn.Module()
        self.inner.register_buffer("state", torch.ones(4, 4))


def build(lines, results):
    source = "def forward(self, x, y):\n" + "".join(f"    {line}\n" for line in [*lines, f"return ({results},)"])
    names = {"torch": torch, "__name__": __name__}
    exec(compile(source, __file__, "exec"), names)
    return type("Drawn", (Base,), {"forward": names["forward"], "source": source})


def arguments(call, model, device):
    """The two inputs, and the memory that they are views of. The second may lie in the first's, or in a buffer."""
    number, first, second, sharing = call
    memories = [((torch.arange(40.0) * k + number) % 7 - 3).to(device) for k in (1, 3)]
    y = model.inner.state[:] if sharing == "buffer" else LAYOUTS[second](memories[sharing == "apart"])
    return (LAYOUTS[first](memories[0]), y), memories


def order_in_memory(tensor):
    """A CPU model's result comes back without the gaps of a tensor that nobody else can see."""
    strides = tensor.squeeze().stride() if tensor.numel() else ()
    return [stride and 1 + sorted(strides).index(stride) for stride in strides]


def observe(kind, calls, device, make):
    """All that can be seen after each call."""
    model, seen = kind().to(device), []
    function = make(model, arguments(calls[0], model, device)[0])
    for call in calls:
        inputs, memories = arguments(call, model, device)
        results = function(*inputs)
        tensors = [*results, *inputs, *memories, model.state, model.inner.state]
        storages = [tensor.untyped_storage() for tensor in tensors]
        seen.append(
            {
                "values": [tensor.tolist() for tensor in tensors],
                "order": list(map(order_in_memory, tensors)),
                "sharing": [next(i for i, other in enumerate(storages) if other is own) for own in storages],
            }
        )
    return seen


def eagerly(kind, calls):
    return observe(kind, calls, "cpu", lambda model, _: model)


def keeps_its_state_in_shape(kind, calls):
    """`torch_vkops.compile` takes one shape, for buffers as for inputs."""

    def checked(model, _):
        def call(*inputs):
            results = model(*inputs)
            if any(buffer.shape != (4, 4) for buffer in model.buffers()):
                raise RuntimeError
            return results

        return call

    return observe(kind, calls, "cpu", checked)


def draw(dice):
    """A module that eager mode takes for every one of the calls."""
    sharings = ["apart"] * 3 + ["input", "buffer"]
    calls = [(n, *dice.choices(range(len(LAYOUTS)), k=2), dice.choice(sharings)) for n in range(_CALLS)]
    names, lines = ["x", "y", "self.state", "self.inner.state"], []
    while len(lines) < _STEPS:
        forms = dice.choices([VALUES, ALIASES, WRITES, RESHAPES, UPDATES], [3, 4, 3, 1, 1.5])[0]
        a, b = dice.choices(names, range(1, len(names) + 1), k=2)
        line, name = dice.choice(forms).format(a=a, b=b), f"t{len(lines)}"
        line = line if forms is UPDATES else f"{name} = {line}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                keeps_its_state_in_shape(build([*lines, line], "x"), calls)
        except (RuntimeError, IndexError, UserWarning):
            continue
        lines.append(line)
        names += [] if forms is UPDATES else [name]
    return build(lines, ", ".join([*dice.sample(names, 2), f"{names[-1]} + 1"])), calls


def dynamo_takes(kind, calls):
    """With any backend, it fails to guard an input or a buffer that is reshaped in place under another name."""
    torch.compiler.reset()
    try:
        observe(kind, calls, "cpu", lambda model, _: torch.compile(model, backend="eager"))
    except (IndexError, AssertionError, torch._dynamo.exc.InternalTorchDynamoError):
        return False
    return True


@pytest.mark.property
@both
@places
@pytest.mark.parametrize("example", first_and_exhaustive(range(12), 3))
def test_a_drawn_module_is_as_in_eager_mode(example, compiler, device, seed):
    dice = random.Random(f"{seed} {example}")
    kind, calls = draw(dice)
    while compiler is dynamo and not dynamo_takes(kind, calls):
        kind, calls = draw(dice)
    for turn, actual, expected in zip(itertools.count(), observe(kind, calls, device, compiler), eagerly(kind, calls)):
        assert actual == expected, f"call {turn} of {calls}\n{kind.source}"
