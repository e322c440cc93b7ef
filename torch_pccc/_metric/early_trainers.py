"""Giving the callback to Trainers that were built before this package was imported."""

import gc
import sys


def adopt() -> None:
    """Find them among the live objects, since Lightning keeps no list. The entry point notes whether there are any."""
    if not getattr(sys.modules.get("_torch_pccc_plugin"), "missed_a_trainer", False):
        return
    from torch_pccc.callbacks import DropPadding

    names = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
    classes = [sys.modules[name].Trainer for name in names]
    for cls in classes:
        classes += cls.__subclasses__()
    # An instance refers to its class. Asking that way builds no list of all objects, and wakes no lazy proxy.
    for trainer in [thing for thing in gc.get_referrers(*classes) if type(thing) in classes]:
        trainer.callbacks = [DropPadding(), *getattr(trainer, "callbacks", ())]
