"""The seam between a definition and a kernel."""

import functools
from collections.abc import Callable


class Replaceable[**Arguments, Result]:
    """A function that `_kernels/dispatch.py` may give a shortcut. A shortcut returns the same result, or None."""

    def __init__(self, definition: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, definition)
        self.definition = definition
        self.shortcut: Callable[..., Result | None] | None = None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = None if self.shortcut is None else self.shortcut(*args, **kwargs)
        return self.definition(*args, **kwargs) if result is None else result
