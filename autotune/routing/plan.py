"""What `dispatch.matmul` does for one combination of shapes, strides, dtypes and modes. Made on the first call."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.routing.policy import TORCH, Choice
from autotune.routing.router import Router
from autotune.settings import checked
from autotune_kernels.devices import gpu_of
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.operands import NotAProductError, Product, pose
from autotune_kernels.launch import Launch, allocator, on_device

torch_precision: Callable[[], str] = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
"""`torch.backends.cuda.matmul.fp32_precision`, which reflects the older switches too, without its attribute chain."""


@dataclass(frozen=True, slots=True)
class Plan:
    choice: Choice
    precision: str | None = None
    """The one asked for, where torch's own setting differs from it."""
    cast: torch.dtype | None = None
    """What autocast would turn the operands into, where they are not that yet."""
    shape: tuple[int, ...] = ()
    multiply: Callable[..., Tensor] | None = None
    """From a, b and optionally a dense, aligned output to the result. None hands the call to PyTorch."""
    by_shape: bool = False
    """PyTorch gets all operands of these shapes, whatever their dtypes, strides and device."""


def make_plan(
    router: Router, a: Tensor, b: Tensor, precision: str | None, autocast: torch.dtype | None, *, load: bool = True
) -> Plan:
    """With `load` off nothing is tuned or compiled, and only the plan's choice is of use."""
    asked = router.settings.precision if precision is None else checked("precision", precision)
    device = a.device
    if b.device != device or gpu_of(device) is None:
        return Plan(Choice(TORCH, f"there is no kernel for tensors on {device} and {b.device}"))
    cast = autocast if needs_cast(a, autocast) or needs_cast(b, autocast) else None
    a, b = (torch.empty_like(x, dtype=cast, device="meta") if needs_cast(x, cast) else x for x in (a, b))
    own = "tf32" if torch_precision() == "tf32" else "ieee"
    differing = asked if a.dtype == torch.float32 and asked != own else None
    try:
        product = pose(a, b, asked or own)
    except NotAProductError as error:
        return Plan(Choice(TORCH, str(error)))
    if not load:
        return Plan(router.choose(GEMM, product.problem, device, torch_can=not differing))
    choice, launch = router.bind(GEMM, product.problem, device, torch_can=not differing)
    if launch is None:
        return Plan(choice, differing, by_shape=router.never_ours(GEMM, product.stems))
    return Plan(choice, differing, cast, product.shape, _multiplier(product, launch, a.dtype, device))


def needs_cast(tensor: Tensor, autocast: torch.dtype | None) -> bool:
    return autocast is not None and tensor.is_floating_point() and tensor.dtype not in (autocast, torch.float64)


def _multiplier(product: Product, launch: Launch, dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    shape, (copy_a, copy_b) = product.shape, product.copies
    strides = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    empty = allocator(device)

    def multiply(a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
        if c is None:
            c = empty(shape, strides, dtype)
        launch(a.expand(copy_a).contiguous() if copy_a else a, b.expand(copy_b).contiguous() if copy_b else b, c)
        return c

    return on_device(multiply, device)
