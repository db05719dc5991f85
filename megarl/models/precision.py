"""Which tensors of a model stay in float32, whatever `model.dtype` is."""

import math
import re

from megarl.models.architecture import Architecture
from megarl.models.file_checks import as_stored
from megarl.models.safetensors_files import StoredTensors

# What tells apart the experts of a layer, and the two halves of a gated MLP's first layer.
_SIBLINGS = re.compile(r"(?<=\.experts\.experts\.)\d+|(?<=\.weight)_[wv]$|(?<=\.bias)_[wv]$")


def float32_keys(model: Architecture, stored: StoredTensors) -> set[str]:
    """The table's keys of the tensors that the files hold in float32, in a model that is mostly narrower.

    A publisher makes such an exception where rounding does harm, as for Qwen3.5's `A_log`. A model that is
    mostly float32 makes no exceptions, and all of it takes `model.dtype`.
    """
    model = as_stored(model, stored)
    plain = [name for name, shape in model.shapes.items() if not stored.is_quantised(name, shape)]
    plain.sort(key=lambda name: str(stored.files.get(name)))  # so that each file is opened once
    names = {name for name in plain if stored.dtype(name) == "F32"}
    if 2 * sum(math.prod(model.shapes[name]) for name in names) > model.parameters:
        return set()
    # Siblings share a parameter or a collective, which has one dtype.
    groups = {
        _SIBLINGS.sub("", key)
        for key, weight in model.table.items()
        if any(link.name in names for link in weight.links)
    }
    return {key for key in model.table if _SIBLINGS.sub("", key) in groups}
