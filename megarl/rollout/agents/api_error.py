"""The errors that are sent to an agent. Each protocol gives them its own shape."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger(__name__)


class APIError(Exception):
    """`code` and `param` are those of OpenAI's API: the kind of error, and the parameter at fault."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


class ContextLengthError(APIError):
    """Agent frameworks recognise this code and these words, and may then shorten their history."""

    def __init__(self, reason: str) -> None:
        message = f"The maximum context length is exceeded: {reason}"
        super().__init__(message, "context_length_exceeded", "messages")


def invalid_value(param: str, reason: object) -> APIError:
    return APIError(f"{param}: {reason}", "invalid_value", param)


@contextlib.contextmanager
def request_errors() -> Iterator[None]:
    """Whatever goes wrong while a request is read refuses that request, and does not end the run."""
    try:
        yield
    except APIError:
        raise
    except Exception as error:
        log.debug("an agent's request cannot be read", exc_info=True)
        reason = f"{type(error).__name__}: {error}"
        raise APIError(f"the request cannot be read: {reason:.500}", "invalid_value") from None
