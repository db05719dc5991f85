"""Decodes images, and stores each distinct one once, as an RGB PNG named after its pixels.

Messages, batches, engines and trainers name an image by that file's path. So equal images have equal paths,
and all of them see the same pixels.
"""

import base64
import hashlib
import io
import os
import re
import reprlib
import threading
import urllib.parse
import uuid
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from megarl.config.schema.data import DEFAULT_MAX_PIXELS
from megarl.utils.files import name_file_on_error

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow would run Ghostscript for some others
_STORED_NAME = re.compile(r"[0-9a-f]{32}-(\d+)x(\d+)\.png")
_URL = re.compile(r"\s*([a-zA-Z][\w+.-]*)://")
_REMEMBERED_SOURCES = 1024


class ImageError(ValueError):
    """An image is missing, broken or not allowed. The caller adds where it came from."""


class ImageStore:
    """A folder of images, which many threads, processes and nodes may add to at once.

    Without a folder, it checks and names images, and writes nothing. With a `refusal`, which says why the
    run can take no images, it refuses all.
    """

    def __init__(self, folder: Path | None, max_pixels: int = DEFAULT_MAX_PIXELS, refusal: str = "") -> None:
        self.refusal = refusal
        self.folder = folder.resolve() if folder else None
        self._max_pixels = max_pixels
        # An agent sends its images again with every request, and a group's episodes often send the same.
        self._recent: dict[bytes, str] = {}  # paths, by the hash of the encoded image
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageStore, (self.folder, self._max_pixels, self.refusal)

    def add(self, source: Any, base: Path | None = None) -> str:
        """Stores a file's bytes, a `data:` URL, a local file or a Pillow image, and returns its path.

        A relative path starts at `base`. Without a `base`, no file is read but this store's own.
        """
        if self.refusal:
            raise ImageError(f"an image cannot be used: {self.refusal}")
        if isinstance(source, Image.Image):
            return self._store(source, "the image")
        if isinstance(source, bytes | bytearray):
            return self._add_encoded(bytes(source), "the image")
        if isinstance(source, str) and source.startswith("data:"):
            return self._add_encoded(_read_data_url(source), "the data: URL")
        if not isinstance(source, str | os.PathLike) or not source:
            raise ImageError(
                f"an image must be bytes, a local file or a data: URL, not {reprlib.repr(source)}"
            )
        path = _local_path(os.fspath(source))
        if path.parent == self.folder and is_stored_name(path.name) and path.is_file():
            return str(path)
        if base is None:
            raise ImageError(
                f"the image {str(path)!r:.200} is a file, which is not read here; send a data: URL"
            )
        return self._add_file(base / path)

    def _add_file(self, path: Path) -> str:
        name = f"the image {str(path)!r:.300}"
        try:
            if not path.is_file():  # a pipe or a device could be read for ever
                raise ImageError(f"{name} is missing")
            with path.open("rb") as file:
                return self._store(_open(file, name), name)
        except OSError as error:
            if error.filename != str(path):  # the store's own disk is at fault
                raise
            raise ImageError(f"{name} cannot be read: {error.strerror}") from None

    def _add_encoded(self, encoded: bytes, name: str) -> str:
        digest = hashlib.sha256(encoded).digest()
        if path := self._recent.get(digest):
            return path
        path = self._store(_open(io.BytesIO(encoded), name), name)
        with self._lock:
            self._recent[digest] = path
            if len(self._recent) > _REMEMBERED_SOURCES:
                del self._recent[next(iter(self._recent))]
        return path

    def _store(self, image: Image.Image, name: str) -> str:
        width, height = image.size  # from the file's header, so nothing has been decoded yet
        if not 0 < width * height <= self._max_pixels:
            raise ImageError(
                f"{name} has {width} x {height} pixels, but must have 1 to {self._max_pixels:,} "
                "(data.max_image_pixels)"
            )
        try:
            image = _as_rgb(image)
        except Exception as error:  # Pillow's decoders share no class of error
            raise ImageError(f"{name} is broken: {error}") from None
        digest = hashlib.sha256(image.tobytes()).hexdigest()[:32]
        path = (self.folder or Path()) / f"{digest}-{image.width}x{image.height}.png"
        if self.folder and not path.exists():
            _write_png(image, path)
        return str(path)


def open_image(path: str | Path) -> Image.Image:
    """Returns the pixels of a stored image."""
    with Image.open(path, formats=_FORMATS) as image:
        return _as_rgb(image)


def is_stored_name(name: str) -> bool:
    return bool(_STORED_NAME.fullmatch(name))


def image_size(path: str) -> tuple[int, int]:
    """Returns a stored image's width and height, which its name holds. Another file is read."""
    match = _STORED_NAME.fullmatch(Path(path).name)
    return (int(match[1]), int(match[2])) if match else open_image(path).size


def as_data_url(path: str | Path, longest_side: int | None = None) -> str:
    """Returns the image as a PNG or, with `longest_side`, as a JPEG that is shrunk to fit."""
    if not Path(path).is_file():
        raise ImageError(f"the image {str(path)!r:.300} is missing")
    image = open_image(path)
    kind = "jpeg" if longest_side else "png"
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _open(file: Any, name: str) -> Image.Image:
    try:
        image = Image.open(file, formats=_FORMATS)
        # A camera's JPEG may hold a preview too, which makes it an MPO.
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
    except Image.DecompressionBombError:
        raise ImageError(
            f"{name} has more pixels than Pillow opens, whatever data.max_image_pixels is"
        ) from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"{name} is broken, or in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:
        raise ImageError(f"{name} is broken: {error}") from None
    if is_animated:
        raise ImageError(f"{name} has several frames, and megarl cannot train on video; give just one")
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    """Returns a copy as a viewer shows it: upright, on white, and in 8 bits. It has no metadata."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip the values at 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    elif image.mode in ("I", "F"):
        raise ImageError("its values have 32 bits, and so no fixed range; save it with 8 or 16")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _write_png(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # a process id is not unique across nodes
    try:
        with name_file_on_error(path):
            image.save(partial, "PNG", compress_level=1)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.endswith(";base64"):
        raise ImageError("a data: URL must begin like data:image/png;base64,")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise ImageError(f"the data: URL is broken: {error}") from None


def _local_path(text: str) -> Path:
    if match := _URL.match(text):
        if not text.startswith("file:///"):
            raise ImageError(
                f"the image is at a URL ({match[1]:.20}://), and megarl fetches none; "
                "give its bytes, a local file or a data: URL"
            )
        text = urllib.parse.unquote(text.removeprefix("file://"))
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for a name such as ~a.png)
