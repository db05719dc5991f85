"""The batch, its declared fields, and how it is stored and packed."""

from megarl.batch.batch import Batch
from megarl.batch.ragged import Ragged

__all__ = ["Batch", "Ragged"]
