"""Giving the callback to Trainers that were built before this package was imported."""

import gc
import sys


def adopt() -> None:
    """Find them among the live objects: Lightning keeps no list, and its entry points have already run."""
    names = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
    classes = tuple(cls for name in names if (cls := getattr(sys.modules.get(name), "Trainer", None)))
    # `isinstance` would wake every lazy proxy in the process.
    for trainer in [thing for thing in gc.get_objects() if issubclass(type(thing), classes)] if classes else ():
        from torch_pccc.callbacks import DropPadding

        trainer.callbacks = [DropPadding(), *getattr(trainer, "callbacks", ())]
