"""For tests that need a model from the hub."""

import pytest
from huggingface_hub import hf_hub_download


def skip_unless_downloadable(model):
    try:
        hf_hub_download(model, "config.json")
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
