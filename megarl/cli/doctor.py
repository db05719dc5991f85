"""`megarl doctor`."""

from typing import Annotated

import typer

from megarl.cli.common import Overrides
from megarl.errors import RunError


def doctor(
    overrides: Overrides = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for cluster.nodes nodes to join.")] = 0,
) -> None:
    """Check versions, devices, shared memory and a collective, here or on cluster.address."""
    from megarl.cluster.doctor import examine
    from megarl.config import load_config

    failed = []
    for finding in examine(load_config(None, overrides or []), wait):
        print(f"{'ok' if finding.ok else 'FAILED':<8}{finding.subject}: {finding.detail}", flush=True)
        failed += [] if finding.ok else [finding.subject]
    if failed:
        raise RunError(f"these checks failed: {', '.join(failed)}")
