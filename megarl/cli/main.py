"""The `megarl` command."""

import io
import logging
import os
import signal
import sys
import threading

import typer

from megarl.cli import config, data, doctor, export, plan, preflight, replay, report, sweep, train
from megarl.errors import InputError, RunError
from megarl.utils.credentials import redact
from megarl.utils.fast_imports import speed_up_imports

app = typer.Typer(
    help="Reinforcement learning for language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
# Unknown flags go to the config loader, which recognises other trainers' flags and names megarl's key.
_WITH_SETTINGS = {"ignore_unknown_options": True}
app.command(context_settings=_WITH_SETTINGS)(train.train)
app.command("eval", context_settings=_WITH_SETTINGS)(train.evaluate)
app.command()(export.export)
app.command()(replay.replay)
app.command()(data.data)
app.command(context_settings=_WITH_SETTINGS)(sweep.sweep)
app.command()(report.report)
app.command(context_settings=_WITH_SETTINGS)(config.config)
app.command(context_settings=_WITH_SETTINGS)(plan.plan)
app.command(context_settings=_WITH_SETTINGS)(preflight.preflight)
app.command()(doctor.doctor)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks up the stream each time, since the progress display replaces it.
        print(f"warning: {redact(record.getMessage())}", file=sys.stderr)


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Sends Ctrl-C again if Python dropped it, which it does when one arrives during a finalizer."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    speed_up_imports()
    sys.unraisablehook = _repeat_lost_interrupt
    if isinstance(sys.stdout, io.TextIOWrapper):  # text that the terminal cannot encode must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("megarl")
    log.handlers, log.propagate = [_WarningPrinter(logging.WARNING)], False
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
