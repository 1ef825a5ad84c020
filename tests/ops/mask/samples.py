"""Samples for the operators on masks. Their results are exact."""

import torch

from ops.samples import FIRST, FP16, FP32, SIZES, T, large, samples_of, transposed

BOOL = (torch.bool,)


def flags(*shape, **options):
    return T(*shape, dtype=torch.bool, **options)


def counts_oracle(mask):
    chunk = 2048 * -(-max(mask.numel(), 1) // 2**20)
    return torch.tensor([part.count_nonzero() for part in mask.flatten().split(chunk) if len(part)], dtype=torch.int32)


def nonzero_oracle(mask, counts, rows, fill=-1, by_column=True):
    found = torch.nonzero_static(mask, size=rows, fill_value=fill)
    return found.t().contiguous().t() if by_column else found.contiguous()


def counted(*shape, view=lambda x: x, offset=0):
    """Returns a mask with an irregular pattern, and its counts."""

    def patterned(x):
        return view(x.copy_((torch.arange(x.numel()) ** 2 % 23 < 9).view(shape)))

    return T(*shape, view=patterned, offset=offset), T(*shape, view=lambda x: counts_oracle(patterned(x)))


counts = samples_of("_mask_counts", FIRST, exactly=counts_oracle)
counts("typical", T(70, 101, view=torch.relu))
counts("bytes", T(8400), dtypes=(torch.bool, torch.uint8, torch.int8, torch.int64))
counts("long_chunks", T(2**20 + 3), dtypes=BOOL)
counts("odd_offset", T(2049, offset=3), dtypes=BOOL)
counts("transposed", T(50, 70, view=transposed), dtypes=BOOL)
counts("scalar", T(), dtypes=BOOL)
counts("empty", T(3, 0), dtypes=BOOL)

nonzero = samples_of("_nonzero", FIRST, exactly=nonzero_oracle)
nonzero("typical", *counted(70, 101), 3000)
nonzero("by_row", *counted(5, 1, 7, 3), 80, 2**40, False, dtypes=BOOL)
nonzero("long_chunks", *counted(2**20 + 3), 2**19, dtypes=BOOL)
nonzero("mostly_fill", *counted(9), 5000, dtypes=BOOL)
nonzero("high_rank", *counted(2, 3, 1, 2, 2, 1, 2, 2, 3, 2), 200, dtypes=BOOL)
nonzero("views", *counted(50, 70, view=transposed, offset=1), 999, dtypes=BOOL)
nonzero("scalar", *counted(), 1, dtypes=BOOL)
nonzero("empty_mask", *counted(3, 0), 4, dtypes=BOOL)
nonzero("no_rows", *counted(9), 0, dtypes=BOOL)

scatter = samples_of("_masked_scatter", FIRST, exactly=lambda x, mask, y: x.masked_scatter(mask, y).contiguous())
scatter("typical", T(1, 37, 128), flags(1, 37, 1), T(37, 128))
scatter("odd_length", T(4099), flags(4099), T(4099), dtypes=SIZES)
scatter("long_chunks", T(2**20 + 3), flags(2**20 + 3), T(2**20), dtypes=FP16)
scatter("views", T(7, 9, view=transposed), flags(9, 7, offset=1), T(8, 9, view=transposed, offset=1))
scatter("broadcast_input", T(5, offset=1), flags(3, 5), T(15), dtypes=FP32)
scatter("no_source", T(5), flags(5, view=torch.zeros_like), T(0), dtypes=FP32)
scatter("scalar", T(), flags(), T(), dtypes=FP32)
scatter("empty", T(0, 3), flags(3), T(2), dtypes=FP32)

large("_mask_counts", T(2**31 - 1), dtypes=BOOL + FP16)
large("_nonzero", T(46000, 46001), T(512, dtype=torch.int32), 2**30 - 1, dtypes=BOOL)
large("_masked_scatter", T(2**31 - 1), flags(2**31 - 1), T(2**31 - 1))
