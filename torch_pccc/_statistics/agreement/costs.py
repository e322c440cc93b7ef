"""Ordered classes: a cost matrix W as a linear map A, such that |A r|² = rᵀ(−W/2)r for any r that sums to 0."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_pccc._input.arrays import as_tensor
from torch_pccc._input.tracing import traced

MOST_CLASSES = 2048


class Costs:
    """The cost of predicting each class when another is true."""

    def __init__(self, weights: Any, classes: int) -> None:
        if classes > MOST_CLASSES:
            raise ValueError(f"`weights` take at most {MOST_CLASSES:,} classes, got {classes:,}.")
        matrix = _checked_matrix(weights, classes)
        self.name = weights if isinstance(weights, str) else hashlib.sha256(matrix.tobytes()).hexdigest()[:12]
        self.argument = weights if isinstance(weights, str) else matrix.tolist()  # as plain values, for a pickle
        self.largest = float(matrix.max())
        self.tell_all_apart = np.count_nonzero(matrix <= 1e-9 * self.largest) == classes
        # The inner products of the classes as points whose squared distances are the costs, with the last at 0.
        inner_products = (matrix[:, -1:] + matrix[-1:] - matrix) / 2
        lengths, directions = np.linalg.eigh(inner_products)
        rounding = 1e-13 * classes * lengths.max()
        if lengths.min() < -rounding:
            raise ValueError(
                "Under these `weights` the error of a forecast could be negative. They must be the squared distances "
                "between some points, as |i − j| and its square are."
            )
        self._arrays = {"map": directions[:, lengths > rounding] * lengths[lengths > rounding] ** 0.5, "costs": matrix}
        self._tensors: dict[tuple[str, torch.device], Tensor] = {}

    def mapped(self, vectors: Any, axis: int = -1) -> Any:
        """Apply A along any axis of a tensor, or along the last axis of an array."""
        if axis == -1:
            return vectors @ self._beside(vectors, "map")
        return (vectors.movedim(axis, -1) @ self._beside(vectors, "map")).movedim(-1, axis)

    def expected(self, p: Any, y: Any) -> Any:
        """Return the mean cost between a class drawn from `p` and one drawn from `y`."""
        return p @ self._beside(p, "costs") @ y

    def _beside(self, other: Any, name: str) -> Any:
        """Return one of the matrices in the library, and on the device, of `other`."""
        if not isinstance(other, Tensor):
            return self._arrays[name]
        tensor = self._tensors.get((name, other.device))
        if tensor is None:
            with torch.inference_mode(False):
                tensor = torch.tensor(self._arrays[name], device="cpu").to(other.device, non_blocking=True)
            if not traced():
                self._tensors[name, other.device] = tensor
        return tensor


def _checked_matrix(weights: Any, classes: int) -> NDArray[np.float64]:
    if isinstance(weights, str):
        if weights not in ("linear", "quadratic"):
            raise ValueError(f"`weights` must be 'linear', 'quadratic' or a matrix of costs, got {weights!r}.")
        steps = abs(np.subtract.outer(np.arange(classes), np.arange(classes))) / (classes - 1)
        return np.asarray(steps if weights == "linear" else steps**2)
    matrix = as_tensor("weights", weights).detach().cpu().double().numpy()
    if matrix.shape != (classes, classes):
        raise ValueError(
            f"`weights` must be a matrix of costs with shape {(classes, classes)}, got {matrix.shape}. "
            "Weights of rows are `sample_weight`."
        )
    symmetric = np.isfinite(matrix).all() and np.allclose(matrix, matrix.T, rtol=1e-12, atol=0)
    if not symmetric or matrix.diagonal().any() or matrix.min() < 0 or not matrix.any():
        raise ValueError(
            "`weights` must be finite and symmetric, with 0 on the diagonal, no negative cost and some above 0."
        )
    return np.ascontiguousarray(matrix)
