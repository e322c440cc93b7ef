"""Records as plain Python values."""

from typing import Any

from torch import Tensor


class Convertible:
    """A record that converts for pandas, JSON and loggers."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that have a value, as Python numbers, lists of them, or dicts for records within."""
        fields = ((name, value) for name, value in vars(self).items() if value is not None and name[0] != "_")
        return {name: _plain(value) for name, value in fields}


def _plain(value: Any) -> Any:
    if isinstance(value, Convertible):
        return value.to_dict()
    return value.tolist() if isinstance(value, Tensor) else value
