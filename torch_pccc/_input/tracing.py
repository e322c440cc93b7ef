"""Telling ordinary tensors from those of a transform or a tracer. PyTorch's private names for that stay here."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad

_MODE = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODE.PROXY, _MODE.FAKE, _MODE.FUNCTIONAL)


def uncompiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep a function out of `torch.compile`, which would recompile it for every step's counters."""
    return cast(Function, torch.compiler.disable(function))


def in_transform() -> bool:
    """Whether a function of `torch.func` is running."""
    return _functorch.peek_interpreter_stack() is not None


def traced() -> bool:
    """Whether a transform or a tracer is running, so that a value read into Python would be missing or frozen."""
    if in_transform() or torch._C._is_tracing():
        return True
    return bool(torch._C._len_torch_dispatch_stack()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def faking() -> bool:
    """Whether tensors are fake: they have shapes but no values."""
    return torch._C._get_dispatch_mode(_MODE.FAKE) is not None


def only_operations_count() -> bool:
    """Whether work done outside PyTorch's operations would be lost, to a trace or to a forward-mode gradient."""
    return forward_ad._current_level >= 0 or traced()


def needs_gradient(tensor: Tensor | None) -> bool:
    """Whether autograd would record work on a tensor."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor's values can be read into Python."""
    return type(tensor) is Tensor and not tensor.is_meta and not traced()


def require_values(tensor: Tensor, statistic: str) -> None:
    """Refuse a tensor without values, for a statistic that sorts them."""
    if not has_values(tensor):
        raise ValueError(
            f"{statistic} sorts the predictions, so it needs their values. "
            "It cannot be traced, or run on fake or meta tensors."
        )


def refuse_cuda_graphs(preds: Any) -> None:
    """Refuse an update that is being recorded. A replay repeats its launches, but not the Python that keeps them."""
    if isinstance(preds, Tensor) and preds.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A metric cannot be updated while a CUDA graph is being captured, since the graph's replays would not "
            "be counted. Update it after each replay, with the graph's outputs."
        )


def is_real_memory(tensor: Tensor) -> bool:
    """Whether a tensor's values lie at its address just as they are."""
    return type(tensor) is Tensor and not tensor.is_neg() and tensor.data_ptr() != 0


def materialised(tensor: Tensor) -> Tensor:
    """Return a tensor that stores its values: PyTorch keeps some zeros and some negations only as a flag."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def without_subclass(tensor: Tensor) -> Tensor:
    """Return a subclass that only adds behaviour, such as MONAI's MetaTensor, as the tensor that it is."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(Tensor)


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspend the running transforms, so that a state can be changed from inside one."""
    with temporarily_clear_interpreter_stack():
        yield


def on_ordinary_tensors[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function that has no gradient work inside `torch.func`, by running it outside on the plain tensors."""

    @functools.wraps(function)
    def outside(*args: Any, **kwargs: Any) -> Any:
        if not in_transform():
            return function(*args, **kwargs)
        plain_args, plain_kwargs = list(map(unwrapped, args)), {name: unwrapped(data) for name, data in kwargs.items()}
        with outside_transforms():
            return function(*plain_args, **plain_kwargs)

    return cast(Function, outside)


def unwrapped(data: Any) -> Any:
    """Return the ordinary tensor inside the wrappers of `torch.func`. Anything else passes through."""
    while isinstance(data, Tensor) and _functorch.is_functorch_wrapped_tensor(data):
        if _functorch.is_batchedtensor(data):
            raise ValueError(
                "This cannot run inside `vmap`, which would need a result for each slice. "
                "Use `functional.pccc` or `functional.brier_score` there, or call it outside."
            )
        if _functorch.is_functionaltensor(data):
            torch._sync(data)  # type: ignore[attr-defined, no-untyped-call]
        data = _functorch.get_unwrapped(data)
    return data
