"""Decoding images as they come, and storing each once."""

import os

import numpy as np
import pytest
from PIL import Image

from megarl.chat.images import ImageError, ImageStore, image_size, open_image
from tests.support.image_inputs import data_url, encoded, picture

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, *BLUE])
    return image


@pytest.mark.parametrize(
    ("file", "left", "right"),
    [
        (encoded(halves("RGB", RED, BLUE), "jpeg", quality=95), RED, BLUE),
        (encoded(halves("RGB", RED, BLUE), "webp", lossless=True), RED, BLUE),
        (encoded(halves("1", 0, 1)), 0, 255),
        (encoded(halves("L", 40, 200)), 40, 200),
        (encoded(halves("I;16", 40 * 257, 200 * 257)), 40, 200),
        (encoded(with_palette()), RED, BLUE),
        (encoded(with_palette(), transparency=1), RED, WHITE),
        (encoded(halves("CMYK", (0, 255, 255, 0), (255, 255, 0, 0)), "jpeg", quality=95), RED, BLUE),
        (encoded(halves("RGBA", (0, 0, 0, 0), (0, 0, 0, 128))), WHITE, 127),
        (encoded(halves("RGBA", (0, 0, 0, 0), (*RED, 255)), "webp", lossless=True), WHITE, RED),
        (encoded(halves("LA", (0, 0), (40, 255))), WHITE, 40),
    ],
    ids=range(11),
)
def test_every_mode_becomes_what_a_viewer_shows(tmp_path, file, left, right):
    stored = Image.open(ImageStore(tmp_path).add(file))
    assert (stored.format, stored.mode, stored.info) == ("PNG", "RGB", {})
    assert np.abs(np.subtract(stored.getpixel((4, 8)), left)).max() <= 2
    assert np.abs(np.subtract(stored.getpixel((28, 8)), right)).max() <= 2


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_exif_turns_an_image_upright_once(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise, which puts the left half on top
    path = ImageStore(tmp_path).add(encoded(halves("RGB", RED, BLUE), kind, exif=exif))
    image = open_image(path)
    assert image.size == image_size(path) == (16, 32)
    assert np.argmax(image.getpixel((8, 4))) == 0 and np.argmax(image.getpixel((8, 28))) == 2


def test_equal_pixels_are_stored_once_however_they_come(tmp_path):
    image, store = picture(0), ImageStore(tmp_path / "store")
    image.save(tmp_path / "a b.bmp")
    sources = [image, encoded(image), data_url(image), "a b.bmp", (tmp_path / "a b.bmp").as_uri()]
    [path] = {store.add(source, base=tmp_path) for source in sources}
    assert open_image(path).tobytes() == image.tobytes()
    reshaped = Image.frombytes("RGB", image.size[::-1], image.tobytes())
    assert len({path, store.add(picture(1)), store.add(reshaped)}) == len(list(store.folder.iterdir())) == 3


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("none.png", "none.png' is missing"),
        ("pipe", "is missing"),
        ("a\0.png", "is missing"),
        ("a" * 5000, "cannot be read"),
        ("http://localhost/a.png", "fetches none"),
        ("data:image/png,abc", "must begin"),
        ("data:image/png;base64,a", "broken"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "none of the formats"),
        (encoded(picture(0))[:-60], "broken"),
        (encoded(picture(0), "jpeg")[:-30], "broken"),
        (encoded(picture(0, 13, 8))[:-60], r"13 x 8 pixels.*data\.max_image_pixels"),  # before it is decoded
        (Image.new("F", (2, 2)), "32 bits"),
        (encoded(picture(0), "webp", save_all=True, append_images=[picture(1)]), "several frames"),
        (None, "must be bytes"),
    ],
    ids=range(14),
)
def test_a_bad_image_is_refused_with_the_cause(tmp_path, source, error):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ImageError, match=error):
        ImageStore(tmp_path / "store", max_pixels=96).add(source, base=tmp_path)
    assert not (tmp_path / "store").exists()


def test_without_a_base_only_the_stores_own_files_are_read(tmp_path):
    store = ImageStore(tmp_path / "store")
    own, other = store.add(picture(0)), ImageStore(tmp_path / "other").add(picture(1))
    assert store.add(own) == own
    for path in (other, other.replace("/other/", "/store/../other/"), f"file://{other}"):
        with pytest.raises(ImageError, match="not read here"):
            store.add(path)
