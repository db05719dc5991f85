"""The result of one check of preflight or doctor, and how it is printed."""

from dataclasses import dataclass
from typing import Literal, Self

from megarl.errors import RunError


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAILED", "skipped"]
    subject: str  # what was checked
    detail: str  # what was found
    hint: str = ""  # how to fix a failure

    @classmethod
    def of(cls, passed: bool, subject: str, detail: str, hint: str) -> Self:
        return cls("ok", subject, detail) if passed else cls("FAILED", subject, detail, hint)

    @property
    def failed(self) -> bool:
        return self.verdict == "FAILED"

    def __str__(self) -> str:
        lines = f"{self.subject}: {self.detail}".splitlines()
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return f"{self.verdict:<8}" + f"\n{'':<8}".join(lines)


def require_below(limit: float, errors: dict[str, float]) -> str:
    """Returns the measured errors as text. Raises a RunError if one reaches the limit or is NaN."""
    described = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    if not all(error < limit for error in errors.values()):
        raise RunError(f"wrong result: {described}; the limit is {limit:g}")
    return described
