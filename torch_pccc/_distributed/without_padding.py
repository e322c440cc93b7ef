"""The loader that a plain loop iterates."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch_pccc._distributed import running
from torch_pccc._distributed.evidence import Evidence
from torch_pccc._distributed.loop import Loop, next_serial
from torch_pccc._distributed.samplers import deals_out_a_stream, layout_of


class LoaderProxy[Item]:
    """Stands in for a loader, so that `sampler.set_epoch` and a Trainer still find what they look for."""

    wrapped_loader: Any
    shorten: bool

    def __init__(self, loader: Iterable[Item], shorten: bool) -> None:
        vars(self).update(wrapped_loader=loader, shorten=shorten)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped_loader":  # not yet set while unpickling
            raise AttributeError(name)
        return getattr(self.wrapped_loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped_loader, name, value)

    def __len__(self) -> int:
        return len(self.wrapped_loader)


class _Unpadded[Item](LoaderProxy[Item]):
    def __iter__(self) -> Iterator[Item]:
        evidence = Evidence(layout_of(self.wrapped_loader), self.shorten)
        loop = Loop(evidence)
        has_repeats = evidence.layout.has_repeats
        try:
            batches = evidence.fetch(self.wrapped_loader, needs_a_metric=False) if has_repeats else self.wrapped_loader
            for index, batch in enumerate(batches):
                loop.enter(index, batch)
                running.loops[:] = [
                    *(other for other in running.loops if other is not loop and other.end_serial is None),
                    loop,
                ]
                yield batch
                _follow_zipped(loop)
                evidence.comes_late |= not loop.was_used
            loop.end_serial = next_serial()
        finally:
            others = [other for other in running.loops if other is not loop]
            running.loops[:] = others or ([loop] if loop.end_serial is not None and has_repeats else [])


def _follow_zipped(loop: Loop) -> None:
    """Keep in step with loops that began inside this one's batch and outlive it, which is what `zip` makes.

    Updates are put down to the last of them, so the loops pool what they know and come to the same decision.
    """
    if loop not in running.loops:
        return
    for other in running.loops[running.loops.index(loop) + 1 :]:
        if other.thread != loop.thread or other.end_serial is not None:
            continue
        mine, theirs = loop.evidence, other.evidence
        if mine.layout != theirs.layout and (mine.layout.has_repeats or theirs.layout.has_repeats):
            mine.layout = theirs.layout = mine.layout._replace(repeats=0, originals=0, located=False)
        loop.was_used |= other.was_used
        mine.habits = theirs.habits
        mine.comes_late = theirs.comes_late = mine.comes_late or theirs.comes_late
        other.zipped_with = loop


def without_padding[Item](loader: Iterable[Item], *, shorten: bool = False) -> Iterable[Item]:
    """Iterate this in place of an evaluation loader under torchrun, Fabric or Accelerate.

    Distributed loaders repeat rows so that all ranks get equally many. Metrics that are updated from this loop leave
    the repeats out, and the number of steps stays the same on all ranks. A Lightning `Trainer` needs none of this.

    A step that passes each batch to the metric once, as loaded, gets the loader's own batches. If it filters,
    reorders, splits or delays them, the last batch comes without its repeat on the ranks that have one.

    Args:
        loader: The loader itself. Put progress bars and `enumerate` around the result.
        shorten: Always take the repeat out of the last batch. A loader of one batch needs this for such a step, since
            there is no earlier batch to learn from.

    Raises:
        TypeError: If `loader` is an iterator or a progress bar, which hides the sampler.
        ValueError: If Accelerate pads the loader in a way that cannot be followed.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader, DistributedSampler
        >>> from torch_pccc import BrierScore
        >>> rows = [(0.9, 1), (0.2, 0), (0.7, 0)]
        >>> sampler = DistributedSampler(rows, num_replicas=2, rank=1, shuffle=False)
        >>> list(sampler)
        [1, 0]
        >>> metric = BrierScore("binary")
        >>> for preds, target in without_padding(DataLoader(rows, 2, sampler=sampler)):
        ...     metric.update(preds, target)
        >>> metric.summary().count
        1
    """
    if isinstance(loader, Iterator) or hasattr(type(loader), "format_meter"):
        raise TypeError(
            f"`without_padding` needs the loader itself to find its sampler, got {type(loader).__name__}. "
            "Wrap the other way round, as in `tqdm(without_padding(loader))`."
        )
    if deals_out_a_stream(loader):
        raise ValueError(
            "Accelerate pads dispatched and iterable loaders as it goes, so their repeats cannot be located. "
            "Prepare a map-style data set with `dispatch_batches=False`."
        )
    if isinstance(loader, LoaderProxy):
        loader, shorten = loader.wrapped_loader, shorten or loader.shorten
    return _Unpadded(loader, shorten)
