"""The formula of a step in one call. Its sixty operations in NumPy cost more than a small batch's sums."""

import functools

import numpy as np
import torch
from torch import Tensor

from torch_pccc._inference.statistic import Statistic
from torch_pccc._kernels.cpu import recording as steps
from torch_pccc._kernels.cpu.compiler import helper, kernel
from torch_pccc._kernels.cpu.memory import Array, Pointer, advanced, pointer, pointer_to
from torch_pccc._kernels.cpu.recording import Recording, StandIn
from torch_pccc._state.fields import Sums


def headline_of(statistic: Statistic, totals: Tensor) -> dict[str, Tensor] | None:
    """Return the estimates of a step, unless it has faults."""
    program, constants, names, shape = _recorded(statistic)
    values = np.empty(shape)
    if not _run(program, constants, totals.data_ptr(), values.reshape(-1)):
        return None
    return {name: torch.from_numpy(values[index, ...]) for index, name in enumerate(names)}


@functools.lru_cache(maxsize=256)
def _recorded(statistic: Statistic) -> tuple[Array, Array, list[str], tuple[int, ...]]:
    """A program's first row has the lengths of the faults, the sums and the memory, and the results' start."""
    fields, recording = statistic.fields, Recording(statistic.fields.size)
    sums = Sums(**{name: StandIn(recording, fields.spans[name].start, shape) for name, shape in fields.shapes.items()})
    results = statistic.headline(sums)
    copies = [recording.step(steps.COPY, value.shape, value.start) for value in results.values()]
    header = fields.width("faults"), fields.size, recording.size, copies[0].start, 0, 0
    program, constants = np.array([header, *recording.steps]), np.array(recording.constants, float)
    return program, constants, list(results), (len(copies), *copies[0].shape)


@kernel
def _run(program: Array, constants: Array, address: int, values: Array) -> bool:
    faults, inputs, size, first_result = program[0, 0], program[0, 1], program[0, 2], program[0, 3]
    memory, totals = np.empty(size), pointer(address, np.float64)
    for i in range(inputs):
        memory[i] = totals[i]
    for i in range(faults):
        if memory[i]:
            return False
    start = pointer_to(memory)
    for i in range(1, len(program)):
        a = advanced(pointer_to(constants) if program[i, 0] == steps.CONSTANT else start, program[i, 3])
        b, c = advanced(start, program[i, 4]), advanced(start, program[i, 5])
        _take_step(program[i, 0], program[i, 1], advanced(start, program[i, 2]), a, b, c)
    for i in range(len(values)):
        values[i] = memory[first_result + i]
    return True


@helper
def _take_step(operation: int, length: int, out: Pointer, a: Pointer, b: Pointer, c: Pointer) -> None:
    """Each operation has a loop of its own, so that it is compiled to vectors."""
    if operation == steps.SUM:
        total = 0.0
        for i in range(length):
            total += a[i]
        out[0] = total
    elif operation == steps.CONSTANT or operation == steps.SPREAD:
        for i in range(length):
            out[i] = a[0]
    elif operation == steps.COPY:
        for i in range(length):
            out[i] = a[i]
    elif operation == steps.ADD:
        for i in range(length):
            out[i] = a[i] + b[i]
    elif operation == steps.SUBTRACT:
        for i in range(length):
            out[i] = a[i] - b[i]
    elif operation == steps.MULTIPLY:
        for i in range(length):
            out[i] = a[i] * b[i]
    elif operation == steps.DIVIDE:
        for i in range(length):
            out[i] = a[i] / b[i]
    elif operation == steps.GREATER:
        for i in range(length):
            out[i] = a[i] > b[i]
    elif operation == steps.AT_MOST:
        for i in range(length):
            out[i] = a[i] <= b[i]
    elif operation == steps.ABSOLUTE:
        for i in range(length):
            out[i] = abs(a[i])
    else:
        for i in range(length):
            yes, no = b[i], c[i]
            out[i] = yes if a[i] else no
