"""The loops of a Lightning Trainer. It fetches batches in one place and hands them to the step in another."""

from collections.abc import Container, Iterator, Sized
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_pccc._distributed import running
from torch_pccc._distributed.evidence import Evidence
from torch_pccc._distributed.loop import Loop, next_serial
from torch_pccc._distributed.samplers import Layout, layout_of
from torch_pccc._distributed.without_padding import LoaderProxy


class _TrainersLoader(LoaderProxy[Any]):
    """An evaluation loader on a rank that may have a repeat, or has no batch at all."""

    evidence: Evidence

    def __init__(self, loader: Any, layout: Layout, shorten: bool) -> None:
        super().__init__(loader, shorten)
        vars(self)["evidence"] = Evidence(layout, shorten, partial(layout_of, loader))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for the loader, so that code which asks what `trainer.val_dataloaders` is acts alike on all ranks."""
        return type(self.wrapped_loader)

    def __len__(self) -> int:
        # Lightning skips all hooks on a rank whose loaders have a length of 0, and the others would wait for it.
        return max(1, len(self.wrapped_loader))

    def __iter__(self) -> Iterator[Any]:
        # A custom sampler's layout can change with the epoch.
        self.evidence.layout = layout_of(self.wrapped_loader, may_run_sampler=False)
        return self.evidence.fetch(self.wrapped_loader, needs_a_metric=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wrapped_loader.__reduce_ex__(protocol)


class TrainerLoops:
    """Keeps `running.loops` in step with one run of a Trainer."""

    def __init__(self, trainer: Any, shorten: bool, wakes_empty_ranks: bool) -> None:
        self._trainer, self._shorten, self._wakes_empty_ranks = trainer, shorten, wakes_empty_ranks
        self._evaluation: list[Loop] = []
        self._training: Loop | None = None
        self._mixes_loaders = False
        strategy = trainer.strategy
        self._originals = {name: vars(strategy).get(name) for name in ("process_dataloader", "all_gather")}
        self._process_dataloader, self._all_gather = strategy.process_dataloader, strategy.all_gather
        strategy.process_dataloader, strategy.all_gather = self._wrapped, self._noting_all_gather

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self.leave()
        trainer = self._trainer
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            if (combined := loop._combined_loader) is not None and any(map(_is_ours, combined.flattened)):
                combined.flattened = [one.wrapped_loader if _is_ours(one) else one for one in combined.flattened]
        for name, original in self._originals.items():
            vars(self._trainer.strategy).pop(name, None)
            if original is not None:
                setattr(self._trainer.strategy, name, original)

    def start_training(self, loaders: list[Any]) -> None:
        """Begin an epoch, whose batches count as they were trained on."""
        layout = layout_of(loaders[0], may_run_sampler=False) if len(loaders) == 1 else None
        self._training = None if layout is None else Loop(Evidence(layout.as_trained()))

    def enter_training(self, index: int, batch: Any) -> None:
        """Take a training batch in hand."""
        self.leave()
        if self._training is not None:
            self._training.enter(index, batch)
            running.loops.append(self._training)

    def start_evaluation(self, loaders: list[Any], fetches_itself: bool, metrics: Container[int]) -> None:
        """Begin a pass over each loader. A step that `fetches_itself` gives no sign of which batch it has."""
        self.leave()
        self._evaluation, self._mixes_loaders = [], fetches_itself
        for loader in loaders:
            if _is_ours(loader):
                evidence = loader.evidence
            else:
                evidence = Evidence(layout_of(loader, may_run_sampler=False), exact_layout=partial(layout_of, loader))
            self._evaluation.append(Loop(evidence, metrics))

    def enter_evaluation(self, index: int, batch: Any, loader: int | None) -> None:
        """Take an evaluation batch in hand. It has no one `loader` if a `CombinedLoader` made it from several."""
        if self._mixes_loaders or (loader is None and len(self._evaluation) != 1):
            loop = Loop(Evidence(Layout(is_provisional=True), exact_layout=self._layout_of_mixed_batches))
        else:
            loop = self._evaluation[loader or 0]
        loop.enter(index, batch)
        running.loops[:] = [loop]

    def end_evaluation(self) -> None:
        """Put the last batch down. Its rows may still reach a metric in the hooks that follow."""
        for loop in self._evaluation:
            loop.end_serial = next_serial()
        running.loops[:] = [
            loop for loop in self._evaluation if loop.evidence.layout.may_have_repeats and loop.index >= 0
        ]

    def leave(self) -> None:
        """Expect no more rows."""
        running.loops.clear()

    def _layout_of_mixed_batches(self) -> Layout:
        return Layout(located=not any(loop.evidence.confirmed_layout().has_repeats for loop in self._evaluation))

    def _wrapped(self, loader: Any) -> Any:
        if self._trainer.training:
            return self._process_dataloader(loader)
        shorten = self._shorten
        if isinstance(loader, LoaderProxy):
            loader, shorten = loader.wrapped_loader, shorten or loader.shorten
        loader = self._process_dataloader(loader)
        layout = layout_of(loader, may_run_sampler=False)
        is_empty = self._wakes_empty_ranks and has_length(loader) and not len(loader)
        return _TrainersLoader(loader, layout, shorten) if layout.may_have_repeats or is_empty else loader

    def _noting_all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.is_tensor(tensor) and tensor.ndim:  # a single number has the same shape after any batch
            for loop in running.loops:
                loop.evidence.gathers = True
        return self._all_gather(tensor, *args, **kwargs)


def _is_ours(loader: Any) -> bool:
    return isinstance(loader, _TrainersLoader)


def has_length(loader: Any) -> bool:
    """Whether `len` works on a loader. A `DataLoader` has the method even if its data set has not."""
    return isinstance(loader, Sized) and isinstance(getattr(loader, "dataset", loader), Sized)


def start_from_the_first_batch(loop: Any) -> None:
    """Make a validation that a checkpoint broke off run whole.

    Lightning starts its loader again, but counts the batches before the break as done, and so never reaches the last.
    """
    loop._data_fetcher.fetched -= loop.batch_progress.current.ready
    loop.batch_progress.reset_on_run()
