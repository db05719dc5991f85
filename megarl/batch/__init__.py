"""The batch of samples that a step works on, and how it is stored and packed. Start with `batch.py`."""

from megarl.batch.batch import Batch
from megarl.batch.ragged import Ragged

__all__ = ["Batch", "Ragged"]
