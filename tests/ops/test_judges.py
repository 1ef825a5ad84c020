"""The accuracy bound and the guarded memory reject what they should."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, random

from ops.oracles import assert_right, conv2d
from torch_vkops import runtime


def test_the_bound_rejects_fp16_accumulation_and_a_dropped_tap():
    x, w = random(1, 64, 6, 6, dtype=torch.float16), random(8, 64, 3, 3, dtype=torch.float16)
    terms = F.unfold(x.float(), 3)[0, :, None] * w.float().flatten(1).T[..., None]

    def verify(sums):
        assert_right(sums.half().view(1, 8, 4, 4), conv2d, x, w)

    verify(terms.sum(0))
    narrow = torch.zeros(8, 16, dtype=torch.float16)
    for step in terms.split(16):  # as cooperative matrices with an fp16 accumulator would add
        narrow += step.sum(0)
    for wrong in (narrow, terms[:-1].sum(0)):
        with pytest.raises(AssertionError, match="not close"):
            verify(wrong)


def test_the_bound_rejects_tf32_inputs():
    a, b = random(16, 64), random(64, 16)
    with pytest.raises(AssertionError, match="not close"):
        assert_right(a.half().float() @ b.half().float(), torch.mm, a, b)


@pytest.mark.parametrize(("offset", "side"), [(-1, "before"), (12, "after")])
def test_guards_notice_one_stray_byte(offset, side):
    context = runtime.context()
    with pytest.raises(AssertionError, match=f"1 bytes were written {side}"), guarded():
        buffer = context.allocate(12)
        context.staging.upload(buffer, offset, 1, lambda memory, _: memory.__setitem__(0, 0))


def test_guarded_memory_starts_as_nan():
    torch.zeros(5, device=DEVICE)  # leaves a freed buffer of the same size
    with guarded():
        assert torch.empty(5, device=DEVICE).cpu().isnan().all()
