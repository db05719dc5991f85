"""The typed settings of a run, and how they are read."""

from megarl.config.loading import load_config
from megarl.config.schema import Config

__all__ = ["Config", "load_config"]
