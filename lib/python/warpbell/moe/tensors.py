"""Checking tensors before their addresses go to the library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

import torch

from ..errors import ArgumentError


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def require(
    name: str,
    tensor: torch.Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    *shape: int | None,
) -> None:
    """None in `shape` is any length. A missing tensor passes."""
    if tensor is None:
        return
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"`{name}` must be a tensor, and is {type(tensor).__name__}")
    got = tensor.shape
    fits = got == shape or (
        len(got) == len(shape)
        and all(wanted in (None, length) for wanted, length in zip(shape, got, strict=True))
    )
    if fits and tensor.dtype is dtype and tensor.device == device and tensor.is_contiguous():
        return
    lengths = ", ".join("any" if length is None else str(length) for length in shape)
    raise ArgumentError(
        f"`{name}` must be contiguous {dtype} [{lengths}] on {device}, and is "
        f"{'' if tensor.is_contiguous() else 'strided '}{tensor.dtype} {list(tensor.shape)} "
        f"on {tensor.device}"
    )


def _refuse(
    name: str, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, *shape: int | None
) -> NoReturn:
    require(name, tensor, device, dtype, *shape)
    raise ArgumentError(f"`{name}` must be a tensor, and is None")


def require_exactly(
    name: str,
    tensor: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, ...],
) -> None:
    """A quicker `require`, for a tensor that must be there and whose shape is known."""
    if not (
        isinstance(tensor, torch.Tensor)
        and tensor.shape == shape
        and tensor.dtype is dtype
        and tensor.device == device
        and tensor.is_contiguous()
    ):
        _refuse(name, tensor, device, dtype, *shape)


def matrix_shape(
    name: str, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, rows: int | None
) -> torch.Size:
    """A quicker `require`, for any number of columns."""
    if not (
        isinstance(tensor, torch.Tensor)
        and len(shape := tensor.shape) == 2
        and (rows is None or rows == shape[0])
        and tensor.dtype is dtype
        and tensor.device == device
        and tensor.is_contiguous()
    ):
        _refuse(name, tensor, device, dtype, rows, None)
    return shape


def require_scales(scales: torch.Tensor, device: torch.device, tokens: int) -> None:
    """They may have any strides, and any type of four bytes."""
    if (
        scales.dim() != 2
        or len(scales) != tokens
        or scales.itemsize != 4
        or scales.device != device
    ):
        raise ArgumentError(
            f"the scales of `x` must be [{tokens}, any] of 4 bytes each on {device}, and are "
            f"{scales.dtype} {list(scales.shape)} on {scales.device}"
        )


def allocator(
    device: torch.device, dtype: torch.dtype, *shape: int, by_column: bool = False
) -> Callable[[], torch.Tensor]:
    """The quickest way to many empty tensors of one shape."""
    if by_column:
        shape = (*shape[:-2], shape[-1], shape[-2])
    model = torch.empty(shape, device="meta")
    model = model.mT if by_column else model
    make = torch.empty(0, dtype=dtype, device=device).new_empty_strided
    return functools.partial(make, tuple(model.shape), model.stride())


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
