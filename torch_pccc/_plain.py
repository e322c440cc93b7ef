"""Records as plain Python values."""

from typing import Any

from torch import Tensor


class Plain:
    """A record that converts for pandas, JSON and loggers."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that have a value, as Python numbers or lists of them."""
        fields = ((name, value) for name, value in vars(self).items() if value is not None and name[0] != "_")
        return {name: value.tolist() if isinstance(value, Tensor) else value for name, value in fields}
