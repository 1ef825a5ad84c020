"""Every call in the table, with every kind of troublesome input, in guarded memory."""

import pytest
import torch
from calls import GROUPS, in_groups
from comparison import REFUSED, assert_right, naming, on_cpu
from draws import NUMBERS, Call
from support import DEVICE, guarded, moved
from table import Quirk
from torch.utils._pytree import tree_leaves

from torch_vkops.errors import FallbackError

pytestmark = [pytest.mark.property, pytest.mark.filterwarnings("ignore::UserWarning")]
# PyTorch's function for each of these takes no `out`, or has several results, whose `out` tests/opinfo checks.
NO_SINGLE_OUT = """flip roll repeat clone cast fill reshape index_put index_fill embedding im2col conv1d conv2d
    spectrum signal complex_product
    depthwise conv_transpose1d conv_transpose2d attention max_pool1d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d
    sort argsort topk kthvalue median nanmedian accumulate
    pad_constant pad_reflect pad_replicate pad_circular nearest1d nearest2d nearest-exact1d nearest-exact2d linear1d
    grid_sample2d grid_sample3d conv3d conv_transpose3d max_pool3d adaptive_max_pool3d adaptive_avg_pool3d nearest3d
    nearest-exact3d trilinear bilinear_antialiased bicubic_antialiased
    bilinear bicubic pixel_shuffle pixel_unshuffle channel_shuffle isfinite isinf isnan relu relu6 hardtanh celu elu
    selu leaky_relu mish silu hardsigmoid hardswish glu prelu threshold masked_fill rsub sum__with_all count_nonzero max
    min aminmax var_mean std_mean layer_norm group_norm instance_norm rms_norm batch_norm weight_norm lrn
    masked_scatter"""


def check(entry, call):
    expected = on_cpu(call)
    with naming(entry.name, call), guarded():
        given = call.map(moved)
        if expected is None:
            with pytest.raises(REFUSED):
                tree_leaves(given.run())[0].cpu()
            return
        results = given.run()
        assert_right(entry, call, results, expected)
        for before, after in zip(call.tensors, given.tensors, strict=True):
            torch.testing.assert_close(after.cpu(), before, rtol=0, atol=0, equal_nan=True, msg="an input was changed")


def draw_until(entry, seed, wanted, shapes=None):
    """Returns the first draw and call for which `wanted(call)` holds, so that no seed leaves an entry untested."""
    for attempt in (seed, *(f"{seed} {again}" for again in range(300))):
        draw, call = entry.draw(attempt, shapes)
        if wanted(call):
            return draw, call
    return pytest.fail(f"no draw of {entry.name} suits this test")


def with_several_tensors(entries):
    return [entry for entry in entries if any(len(entry.draw(fixed, "small")[1].tensors) > 1 for fixed in range(12))]


def can_mix(call):
    """Whether the call has tensors that could differ. A tensor with no dimensions is treated as a number."""
    return len(call.tensors) > 1 and all(t.dim() for t in call.tensors)


@in_groups
def test_views_and_numbers(entries, seed):
    for entry in entries:
        for numbers in NUMBERS:
            check(entry, entry.draw(seed, numbers=numbers)[1])


@in_groups
def test_empty_tensors(entries, seed):
    def is_empty(call):
        return not all(t.numel() for t in call.tensors)

    for entry in entries:
        if entry.name != "pixel_unshuffle":  # the CPU gives its empty result the wrong shape
            call = draw_until(entry, seed, is_empty, "empty")[1]
            if (
                not entry.quirks & (Quirk.REFUSES_EMPTY_SINCE_2_14 | Quirk.REFUSES_EMPTY_BATCH)
                or on_cpu(call) is not None
            ):
                check(entry, call)


def _bytes(tensor):
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0).cpu().view(torch.uint8)


def _can_write(entry, call, in_place):
    """Whether the CPU takes this call with a target."""
    expected = on_cpu(call)
    if expected is None or (Quirk.RESIZES_OUT_FOR_A_VECTOR in entry.quirks and call.args[0].dim() == 1):
        return False
    like = call.args[0] if in_place else expected[0]
    plain = like.clone(memory_format=torch.contiguous_format)  # the CPU's tril and triu overrun a permuted `out`
    fits = (like.shape, like.dtype) == (expected[0].shape, expected[0].dtype)
    return fits and on_cpu(call.writing(plain, in_place)) is not None


def check_write(entry, in_place, seed):
    """The target is a view, and may share memory with an input. Inputs count as read before anything is written."""
    draw, call = draw_until(entry, seed, lambda call: _can_write(entry, call, in_place))
    like = call.args[0] if in_place else on_cpu(call)[0]
    target = draw.laid_out(like, expand=False)
    inputs = call.tensors
    # Indices and integer divisors must keep their values.
    free = [i for i, t in enumerate(inputs) if i >= in_place and t.dtype == like.dtype and t.is_floating_point()]
    may_share = free and Quirk.WRITES_BEFORE_READING not in entry.quirks
    shared = draw.choice(free) if may_share and draw.random() < 0.7 else None
    memory = torch.cat([_bytes(target).view(like.dtype), draw.values([9], like.dtype)])
    layouts = {"target": (target.shape, target.stride(), target.storage_offset())}
    if shared is not None:
        source = inputs[shared]
        memory = torch.cat([memory, draw.values([len(_bytes(source)) // like.itemsize], like.dtype)])
        same = source.shape == target.shape and draw.flag()
        layouts[shared] = layouts["target"] if same else (source.shape, source.stride(), draw.randint(0, 9))
    if in_place:
        layouts[0] = layouts["target"]

    def placed(memory, move):
        views = {key: memory.as_strided(*layout) for key, layout in layouts.items()}
        return call.given(views[i] if i in views else move(t) for i, t in enumerate(inputs)), views["target"]

    call, _ = placed(memory, lambda t: t)
    with naming(entry.name, "in place" if in_place else "out", call, layouts), guarded():
        after = memory.to(DEVICE)
        given, target = placed(after, moved)
        try:
            given.writing(target, in_place).run()
        except FallbackError:
            raise
        except REFUSED:
            if on_cpu(Call.writing(*placed(memory.clone(), lambda t: t), in_place)) is not None:
                raise
        else:
            assert_right(entry, call, target, on_cpu(call))
            memory.as_strided(*layouts["target"]).copy_(target.cpu())
        assert torch.equal(_bytes(after), _bytes(memory)), "memory outside the target was written"


@in_groups
def test_targets_may_be_views_and_overlap_inputs(entries, seed):
    for entry in entries:
        if entry.name not in NO_SINGLE_OUT.split():
            check_write(entry, False, seed)
        if entry.draw(seed)[1].writing(None, in_place=True):
            check_write(entry, True, seed)


@in_groups
def test_mixed_devices_are_both_named(entries, seed):
    for entry in with_several_tensors(entry for entry in entries if Quirk.ANY_DEVICES not in entry.quirks):
        call = draw_until(entry, seed, lambda call: can_mix(call) and on_cpu(call) is not None, "small")[1]
        tensors = call.tensors
        for odd in range(1 if Quirk.INDICES_MAY_BE_ON_THE_CPU in entry.quirks else len(tensors)):
            with naming(entry.name, odd, call), pytest.raises(RuntimeError, match=f"(?s)(?=.*cpu)(?=.*{DEVICE.type})"):
                call.given(t if i == odd else moved(t) for i, t in enumerate(tensors)).run()


@in_groups
def test_mixed_dtypes_are_promoted_or_refused_as_on_the_cpu(entries, seed):
    for entry in with_several_tensors(entry for entry in entries if torch.float32 in entry.dtypes):
        first = 1 if Quirk.ADDEND_OF_ANY_DTYPE in entry.quirks else 0
        checked = slice(first, 2 if Quirk.BIAS_OF_ANY_DTYPE in entry.quirks else None)

        def floats(call, checked=checked):
            return [t for t in call.tensors[checked] if t.is_floating_point()]

        draw, call = draw_until(entry, seed, lambda call, floats=floats: can_mix(call) and floats(call))
        odd = draw.choice(floats(call))
        other = torch.float16 if odd.dtype == torch.float32 else torch.float32
        check(entry, call.given(t.to(other) if t is odd else t for t in call.tensors))


def test_a_repeated_dimension_is_refused(seed):
    def lists_dims(call):
        return isinstance(dims := call.args[-1], list) and isinstance(dims[0], int)

    for entry in GROUPS["reductions"] + GROUPS["statistics"] + GROUPS["data"]:
        if any(lists_dims(entry.draw(fixed, "small")[1]) for fixed in range(12)):
            call = draw_until(entry, seed, lists_dims, "small")[1]
            dims = call.args[-1]
            check(entry, call._replace(args=(*call.args[:-1], [*dims, dims[0] - call.tensors[0].dim()])))
