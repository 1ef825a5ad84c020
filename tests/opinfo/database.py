"""PyTorch's OpInfo entries. Importing them changes global settings, which this puts back."""

import hypothesis
import torch

with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import core
hypothesis.settings.load_profile("vkops")
# It searches the stack for one of PyTorch's own test cases, for each list of samples, which takes a tenth of a second.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

ENTRIES = {entry.full_name: entry for entry in op_db}


def supporting(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


def is_pointwise(entry):
    return isinstance(entry, core.UnaryUfuncInfo | core.BinaryUfuncInfo)
