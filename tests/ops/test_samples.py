"""The checks that every operator gets from its samples."""

import pytest
import torch
from support import DEVICE, assert_same_layout, call, cpu_and_device, first_and_exhaustive, moved
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ops.oracles import ORACLES, check
from ops.samples import CASES, TYPICAL
from torch_vkops.dispatch.library import OPERATORS

typical = [case for cases in TYPICAL.values() for case in cases]
others = [case for case in CASES if case.name != "typical"]
split = [case for case in others if case.name.startswith(("deep", "long"))]


def test_every_operator_has_samples_and_an_oracle():
    assert OPERATORS.keys() == TYPICAL.keys() == ORACLES.keys()
    assert {case.name for case in typical} == {"typical"} and len(typical) + len(others) == len(CASES)


@cpu_and_device
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=pytest.mark.never_thinned) for case in typical] + first_and_exhaustive(others, 0),
    ids=str,
)
def test_matches_pytorch(case, device):
    args, kwargs = case.make()
    check(case.operator, *args, device=device, **kwargs)


@pytest.mark.no_device
@pytest.mark.parametrize("name", OPERATORS)
def test_fake_kernel_predicts_the_result(name):
    operator = getattr(torch.ops.vkops, name)
    for case in (case for case in CASES if case.operator == name):
        args, kwargs = case.make()
        real = operator(*args, **kwargs)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fake = operator(*args, **kwargs)
        for predicted, actual in zip(tree_leaves(fake), tree_leaves(real), strict=True):
            assert predicted.dtype == actual.dtype, case
            assert_same_layout(predicted, actual)


@pytest.mark.exhaustive
@cpu_and_device
@pytest.mark.parametrize("case", [case for case in typical if case.dtype == torch.float32], ids=str)
def test_opcheck(case, device, monkeypatch):
    if device == DEVICE and OPERATORS[case.operator].overload._schema.is_mutable:
        pytest.skip("torch's auto_functionalized has no kernel for this device")
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")  # opcheck compares tensors with operators that have no shader
    args, kwargs = case.make()
    args, kwargs = tuple(moved(a, device) for a in args), {name: moved(a, device) for name, a in kwargs.items()}
    results = torch.library.opcheck(OPERATORS[case.operator].overload, args, kwargs)
    assert set(results.values()) == {"SUCCESS"}


@cpu_and_device
@pytest.mark.parametrize("case", typical, ids=str)
def test_leaves_its_arguments_alone(case, device):
    args, kwargs = case.make()
    copies = tree_map_only(torch.Tensor, lambda a: a.clone().to(device), args)
    call(getattr(torch.ops.vkops, case.operator), device, *copies, **kwargs)
    read = [i for i, p in enumerate(OPERATORS[case.operator].overload._schema.arguments[: len(args)]) if not p.is_write]
    pairs = zip(*(tree_leaves([each[i] for i in read]) for each in (copies, args)), strict=True)
    for copy, given in (pair for pair in pairs if isinstance(pair[1], torch.Tensor)):
        torch.testing.assert_close(copy, given, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("case", first_and_exhaustive(typical + split, len(typical)), ids=str)
def test_gives_the_same_bits_on_every_run(case):
    args, kwargs = case.make()
    results = [call(getattr(torch.ops.vkops, case.operator), DEVICE, *args, **kwargs) for _ in range(4)]
    for parts in zip(*map(tree_leaves, results), strict=True):
        assert len({part.cpu().flatten().view(torch.uint8).numpy().tobytes() for part in parts}) == 1
