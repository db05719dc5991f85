"""The settings of a run: their schema, and how they are read from recipes and overrides.

`load_config` returns a frozen `Config`. The keys are declared in `schema/`, in a file for each section.
"""

from megarl.config.loading import load_config
from megarl.config.schema import Config

__all__ = ["Config", "load_config"]
