"""PyTorch's tensors and reductions, in the terms of the C++ library."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from pardev.torch import _link
from pardev.torch._errors import invalid


class _DTypes(dict[torch.dtype, int]):
    def __missing__(self, dtype: torch.dtype) -> int:
        # Other types travel as integers of their size, and have no reduction.
        return _link.DTYPES[f"uint{8 * dtype.itemsize}"]


DTYPES = _DTypes(
    (getattr(torch, name), code)
    for name, code in _link.DTYPES.items()
    if hasattr(torch, name)
)

SUM = _link.REDUCTIONS["sum"]
MAX = _link.REDUCTIONS["max"]
MEAN = _link.REDUCTIONS["mean"]
_REDUCTIONS = {
    getattr(ReduceOp, theirs).value: _link.REDUCTIONS[ours]
    for theirs, ours in {
        "SUM": "sum",
        "PRODUCT": "prod",
        "MIN": "min",
        "MAX": "max",
        "AVG": "mean",
        "BAND": "and",
        "BOR": "or",
        "BXOR": "xor",
        "PREMUL_SUM": "sum",
    }.items()
}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value


def reduction_of(options: Any) -> _link.Reduction:
    return _REDUCTIONS[options.reduceOp.op.value]


def to_reduce(tensor: Tensor, options: Any) -> tuple[Tensor, _link.Reduction]:
    """Returns the contiguous values that `tensor` contributes, and the reduction."""
    if tensor.dtype not in DTYPES:
        raise invalid(f"{tensor.dtype} has no reduction; convert the tensor")
    code = options.reduceOp.op.value
    if code == _PREMUL_SUM:
        product = tensor.detach() * options.reduceOp.factor
        tensor = product.to(tensor.dtype).view(tensor.shape)
    return dense(tensor), _REDUCTIONS[code]


def dense(tensor: Tensor) -> Tensor:
    """`tensor` itself if it is contiguous, or else a copy that is."""
    if tensor.layout is not torch.strided:
        raise invalid(
            f"this call does not take the layout {tensor.layout}; use to_dense()"
        )
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


def write(target: Tensor, source: Tensor) -> None:
    """Copies a result to its place, unless it is there. For any thread."""
    if source is not target:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(source if source.is_sparse else source.view(target.shape))


def as_bytes(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor."""
    flat = tensor.detach().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)


def spec(tensor: Tensor) -> str:
    """Such as "float32[2, 3]"."""
    layout = "" if tensor.layout is torch.strided else f"{tensor.layout} "
    return f"{layout}{tensor.dtype}{list(tensor.shape)}".replace("torch.", "")
