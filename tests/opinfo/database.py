"""PyTorch's OpInfo entries. Importing them changes global settings, which this puts back."""

import hypothesis
import torch

with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
hypothesis.settings.load_profile("vkops")

ENTRIES = {entry.full_name: entry for entry in op_db}


def supporting(dtype):
    return [name for name, entry in ENTRIES.items() if dtype in entry.supported_dtypes("cpu")]


def is_pointwise(entry):
    return isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)
