"""The module in which a pickle, such as a file from torch.save, looks for `LogProbs`."""

from .ops.result import LogProbs

__all__ = ["LogProbs"]
