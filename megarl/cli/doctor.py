"""`megarl doctor`."""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from megarl.cli.common import Overrides
from megarl.errors import InputError, RunError

_DEFAULTS = ["cluster.timeout=600"]  # a collective that hangs should not take an hour to say so


def doctor(
    overrides: Overrides = None,
    recipe: Annotated[
        str | None, typer.Option(help="Check attention with the shapes of this recipe's model.")
    ] = None,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for cluster.nodes nodes to join.")] = 0,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check only the nodes, and run no GPU kernels.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this check, even on a CPU. May be repeated."),
    ] = None,
    deadline: Annotated[
        float | None, typer.Option(min=1, help="Seconds that each GPU check may take.")
    ] = None,
) -> None:
    """Check this host's installation and GPUs, or the nodes of the cluster at cluster.address."""
    from megarl.checks.doctor.cluster_checks import examine_cluster
    from megarl.checks.doctor.gpu_checks import examine_host, select_checks
    from megarl.config import load_config

    config = load_config(None, [*_DEFAULTS, *(overrides or [])])
    named = select_checks(only or [])
    run = load_config(recipe, overrides or []) if recipe else None
    if run:  # its cluster and engine settings describe other machines, so they are left out
        config = config.updated({"model": run.model, "actor": run.actor, "cluster.env": run.cluster.env})
    if named and (quick or config.cluster.address):
        raise InputError(
            "--only: runs GPU checks on this host, and cannot be combined with --quick or cluster.address"
        )
    folder = Path(config.run.dir or tempfile.mkdtemp(prefix="megarl-"))
    parts = []
    if not named:
        parts.append(examine_cluster(config, folder / "logs", wait, run))
    if not quick and not config.cluster.address:  # a cluster's GPUs may be in use by other jobs
        parts.append(examine_host(config, named, folder / "logs" / "doctor", deadline))

    failed = []
    for finding in itertools.chain(*parts):
        print(finding, flush=True)
        if finding.failed:
            failed.append(finding.subject)
    if failed:
        raise RunError(f"these checks failed: {', '.join(failed)}")
    if not config.run.dir:
        shutil.rmtree(folder)
