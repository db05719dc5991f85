"""Downloads a model's files from the Hugging Face hub, or from a mirror that cannot list them."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import tqdm

from megarl.models.model_folder import INDEX, WEIGHTS

# The file names to try for a pattern when the hub cannot list a model's files.
_USUAL_NAMES = {
    "tokenizer*": ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    "chat_template.*": ("chat_template.jinja", "chat_template.json"),
    "*processor_config.json": (
        "processor_config.json",
        "preprocessor_config.json",
        "video_preprocessor_config.json",
    ),
}
_ABSENT = (403, 404)  # a mirror on object storage answers 403 for a file that it lacks
_THREADS = 8


def download(model: str, patterns: Sequence[str], progress_bar: type | None) -> Path:
    """Downloads the files that match the patterns, and returns the model's folder in the hub's cache."""
    try:
        folder = Path(hub.snapshot_download(model, allow_patterns=list(patterns), tqdm_class=progress_bar))
    except Exception:
        return _download_by_name(model, patterns, progress_bar)
    if _has_listing(model):
        return folder
    # Without a listing, `snapshot_download` has returned whatever is in the cache, which may be incomplete.
    try:
        return _download_by_name(model, patterns, progress_bar)
    except Exception as error:
        has_weights = all(any(folder.glob(name)) for name in patterns if name.endswith(".safetensors"))
        if has_weights and _http_status(error) is None:  # the hub is offline, so trust the cache
            return folder
        raise


def _has_listing(model: str) -> bool:
    try:
        return bool(hub.get_cached_repo_tree(model))
    except CachedRepoTreeNotFoundError:
        return False


def _download_by_name(model: str, patterns: Sequence[str], progress_bar: type | None) -> Path:
    try:
        folder = Path(hub.hf_hub_download(model, "config.json")).parent
    except LocalEntryNotFoundError as error:  # its own message blames the connection, whatever the cause
        raise OSError(error.__cause__ or error) from error
    file_bar = _file_bar_class(progress_bar(unit="B")) if progress_bar else None

    def get(name: str) -> None:
        try:
            file = hub.hf_hub_download(model, name, tqdm_class=file_bar)
        except Exception as error:
            if name.endswith(".safetensors") or _http_status(error) not in _ABSENT:
                raise OSError(f"{name}: {error.__cause__ or error}") from error
        else:
            if Path(file) != folder / name:
                raise OSError("the model changed during the download; try again")

    names = [name for p in patterns if p != WEIGHTS for name in _USUAL_NAMES.get(p, [p])]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(get, names))
        if WEIGHTS in patterns:
            get(INDEX)
            list(pool.map(get, _weight_files(folder)))
    return folder


def _weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def _http_status(error: BaseException) -> int | None:
    """Returns the HTTP status that caused this error, or None if the hub did not answer."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code
    return _http_status(error.__cause__) if error.__cause__ else None


def _file_bar_class(total: Any) -> Any:
    """Returns a progress bar class for single files, which adds their bytes to the bar `total`."""

    class FileBar(tqdm):
        def update(self, n: float | None = 1) -> None:
            total.update(n)

    return FileBar
