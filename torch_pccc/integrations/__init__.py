"""Ways into other libraries. Neither is imported until it is used, and neither is a dependency."""

from torch_pccc.integrations import sklearn, transformers

__all__ = ["sklearn", "transformers"]
