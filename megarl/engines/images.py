"""How a request names its images, and which of a run's servers can take them."""

from collections.abc import Sequence

from megarl.algorithms.roles import teacher_server, uses_engines
from megarl.chat.placeholders import ImageSpan
from megarl.config import Config


def image_data(images: Sequence[ImageSpan]) -> list[str] | None:
    """Returns that field of a request. SGLang's schema has no place for a span, so it follows the path."""
    return [f"{path}#{start}:{stop}" for path, start, stop in images] or None


def read_image_data(entry: str) -> ImageSpan:
    path, _, span = entry.rpartition("#")
    start, stop = map(int, span.split(":"))
    return ImageSpan(path, start, stop)


def why_servers_take_no_images(config: Config) -> str | None:
    """A server that the user has launched has SGLang's own processor, which cannot read these requests."""
    if config.rollout.urls and uses_engines(config):
        return "the servers of rollout.urls take no images; leave it unset, and megarl launches the engines"
    if teacher_server(config):
        return "a teacher on a server takes no images; give algorithm.teacher as a model's path"
    return None
