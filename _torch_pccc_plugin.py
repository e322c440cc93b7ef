"""The entry point that Lightning calls for every `Trainer` in the environment.

It stands outside the package, so that a program which does not use torch_pccc never imports it.
"""

import sys

missed_a_trainer = False


def callbacks() -> list[object]:
    """Return the callbacks to add: none, unless the program has imported torch_pccc."""
    if sys.modules.get("torch_pccc") is None:
        global missed_a_trainer
        missed_a_trainer = True  # if the import comes later, it must look for this Trainer
        return []
    from torch_pccc.callbacks import DropPadding

    return [DropPadding()]
