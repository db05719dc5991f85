"""What a check comes to."""

from dataclasses import dataclass
from typing import Literal, Self

from megarl.errors import RunError


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "FAILED", "skipped"]
    subject: str
    detail: str
    cure: str = ""

    @classmethod
    def of(cls, passed: bool, subject: str, detail: str, cure: str) -> Self:
        return cls("ok", subject, detail) if passed else cls("FAILED", subject, detail, cure)

    @property
    def failed(self) -> bool:
        return self.verdict == "FAILED"

    def __str__(self) -> str:
        lines = f"{self.subject}: {self.detail}".splitlines()
        if self.cure:
            lines.append(f"cure: {self.cure}")
        return f"{self.verdict:<8}" + f"\n{'':<8}".join(lines)


def require_below(limit: float, errors: dict[str, float]) -> str:
    """Describes the errors, or raises if one is too large or is NaN."""
    described = ", ".join(f"{name} {error:.2g}" for name, error in errors.items())
    if not all(error < limit for error in errors.values()):
        raise RunError(f"wrong result: {described}; the limit is {limit:g}")
    return described
