"""A config's prompts: for a run, and for the commands that only look ahead at one."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from megarl import envs
from megarl.config import Config
from megarl.config.epochs import resolve_epochs
from megarl.data.load import PackedPrompts, Reading, load_prompts
from megarl.data.sources import MissingFile, needs_download, open_source

log = logging.getLogger(__name__)


def read_prompts(config: Config, key: str, sources: Sequence[str]) -> PackedPrompts:
    if not sources:
        return PackedPrompts()
    return load_prompts(sources, config.data, key=key, require_answer=envs.needs_answer(config))


def warn_of_changed_answers(config: Config, readings: Iterable[Reading]) -> None:
    """A user's `int(guess) == ground_truth` is never true of text. Setting the key either way ends this."""
    function = config.reward.function
    own_code = config.rollout.environment or (function and function not in envs.BUILTIN_REWARDS)
    changed = [reading.source for reading in readings if reading.answers_made_text]
    if own_code and changed and "answers_as_text" not in config.data.model_fields_set:
        log.warning(
            "%s stores answers that are not text, and your reward gets them as text, such as '6' for 6; "
            "set data.answers_as_text=false to keep their type, or true if text is right",
            changed[0],
        )


def resolve_lengths(configs: Iterable[Config]) -> None:
    """Turns each `run.epochs` into steps. Runs with the same data read it once."""
    sizes: dict[str, int] = {}
    for config in configs:
        if config.run.epochs is None:
            continue
        sources = [] if config.rollout.from_file else config.data.train
        if str(sources) not in sizes:
            sizes[str(sources)] = len(read_prompts(config, "data.train", sources))
        if sources or config.rollout.from_file:
            resolve_epochs(config, sizes[str(sources)])


def check_data(config: Config) -> list[str]:
    """Reads what is on this machine, and says in lines what it found. A bad file raises InputError."""
    if config.rollout.from_file:
        return [_check_recorded(Path(config.rollout.from_file))]
    lines: list[str] = []
    readings: list[Reading] = []
    for key, sources in (("data.train", config.data.train), ("data.validation", config.data.validation)):
        absent = {spec: why for spec in sources if (why := _why_absent(config, key, spec))}
        lines += absent.values()
        prompts = read_prompts(config, key, [spec for spec in sources if spec not in absent])
        readings += prompts.readings
        if prompts:
            lines.append(f"{key}: {len(prompts):,} prompts{' in the other sources' if absent else ''}")
        if key == "data.train" and prompts and not absent and config.run.epochs:
            resolve_epochs(config, len(prompts))
            lines.append(f"run.epochs={config.run.epochs}: the run ends at step {config.run.steps:,}")
    if not config.data.train:
        lines.insert(0, "data.train: is not set; training needs it")
    warn_of_changed_answers(config, readings)
    return lines


def _why_absent(config: Config, key: str, spec: str) -> str | None:
    if needs_download(spec):
        return f"{key}: {spec} is not checked, since that would download it"
    try:
        open_source(spec, config.data, key)
    except MissingFile as error:
        return f"{error} (training needs it)"
    return None


def _check_recorded(path: Path) -> str:
    from megarl.batch.files import read_rollouts

    if not path.exists():
        return f"rollout.from_file: {path}: no such file (training needs it)"
    return f"rollout.from_file: {sum(len(step.batch) for step in read_rollouts(path)):,} rows"
