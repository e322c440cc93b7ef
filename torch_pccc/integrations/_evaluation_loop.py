"""What `compute_metrics` must know of the Hugging Face `Trainer` that calls it, and is not told."""

import inspect
from collections.abc import Sized
from typing import Any, NamedTuple

from torch_pccc._distributed.samplers import shards_a_stream


class EvaluationLoop(NamedTuple):
    """A running call of `Trainer.evaluation_loop`. The defaults stand for any other caller."""

    loader: Any = None
    identity: object = None
    gathers_objects: bool = False  # from several processes, which turns each batch into a list of its texts
    streams: bool = False

    def repeats_among(self, texts: int) -> int:
        """Return how many of an evaluation's texts are repeats, with which the Trainer has filled its last batch."""
        shard = self.loader.dataset if shards_a_stream(self.loader) else None
        if shard is None or shard.num_processes == 1 or shard.drop_last:
            return 0
        real = len(shard.dataset) if isinstance(shard.dataset, Sized) else sum(1 for _ in shard.dataset)
        repeats = -real % (shard.batch_size * (1 if shard.split_batches else shard.num_processes))
        has_one_reader = self.loader.num_workers <= 1
        if texts == real or (real and has_one_reader and not repeats):
            return 0
        if texts != real + repeats or not has_one_reader:
            raise ValueError(
                "With an iterable data set and `dispatch_batches=False`, the Trainer repeats texts to fill its last "
                f"batch. They cannot be located: {texts:,} rows came, and the data set gave {real:,} when it was "
                "counted. Use a map-style data set, or else at most one loader worker, data that can be read twice, "
                "and no wrapper that changes the rows."
            )
        return int(repeats)


def calling_loop() -> EvaluationLoop:
    """Return the loop that this thread is inside of."""
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name == "evaluation_loop" and "dataloader" in frame.f_locals):
        frame = frame.f_back
    arguments: Any = None if frame is None else getattr(frame.f_locals.get("self"), "args", None)
    if frame is None or not hasattr(arguments, "batch_eval_metrics"):
        return EvaluationLoop()
    return EvaluationLoop(
        frame.f_locals["dataloader"],
        frame.f_locals.setdefault("torch_pccc_identity", object()),  # keeping the frame would keep its logits
        arguments.eval_use_gather_object and arguments.world_size > 1,
        arguments.batch_eval_metrics,
    )
