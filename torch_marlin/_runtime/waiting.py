"""Which of torch's ops cannot be replayed, because the host takes part in them."""

from typing import Any

import torch
from torch import Tensor

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def waits_for_values(op: Any, args: Any, kwargs: dict[str, Any], device_type: str) -> bool:
    """Whether the op reads the values of a tensor of that device type on the host, or copies them between the two."""
    name = op._opname
    if name == "_to_copy":
        return bool((kwargs.get("device") or args[0].device).type != args[0].device.type)
    if name in _INDEXING:
        indices = (index for index in args[1] if index is not None)
        waits = any(index.device != args[0].device or index.dtype == torch.bool for index in indices)
    elif name == "copy_":
        waits = isinstance(args[1], Tensor) and args[0].device != args[1].device
    else:
        by_values = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        waits = by_values and kwargs.get("output_size") is None
    return waits and any(isinstance(each, Tensor) and each.device.type == device_type for each in args)
