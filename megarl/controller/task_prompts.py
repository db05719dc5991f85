"""A config's prompts: for a run, and for the commands that only look ahead at one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from megarl.config import Config
from megarl.config.epochs import resolve_epochs
from megarl.config.schema.tasks import naming_task, task_prefix
from megarl.data import Prompt
from megarl.data.dataset import PromptDataset, load_prompts
from megarl.data.formats.opening import MissingFile, needs_download, open_rows
from megarl.data.row_checks import RowConsumers
from megarl.errors import InputError
from megarl.rewards.functions import BUILTIN_REWARDS
from megarl.rollout import plugin_checks


def require_sources(config: Config, *, train: bool) -> None:
    """Training needs prompts for each task that has a weight, and an evaluation for any one task."""
    configs = config.task_configs
    if not train and not any(own.data.validation for own in configs.values()):
        raise InputError("data.validation: is required")
    for task, own in configs.items():
        if train and task in config.task_weights and not own.data.train:
            raise InputError(f"{task_prefix(task)}data.train: is required")


def read_task_prompts(config: Config, *, train: bool) -> tuple[dict[str, Sequence[Prompt]], list[Prompt]]:
    """The training prompts by task, and all validation prompts. Under `run.epochs`, it sets `run.steps`."""
    by_task: dict[str, Sequence[Prompt]] = {}
    validation: list[Prompt] = []
    for task, own in config.task_configs.items():
        trains = train and task in config.task_weights
        with naming_task(task):
            held_out = read_prompts(own, "data.validation", own.data.validation)
            training = read_prompts(own, "data.train", own.data.train if trains else [])
        training.task = held_out.task = task
        validation += _first_of_each_source(held_out, config.validation.max_prompts)
        if trains:
            by_task[task] = training
    if train:
        resolve_epochs(config, sum(map(len, by_task.values())))
    return by_task, validation


def _first_of_each_source(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    seen, kept = Counter[str](), []
    for prompt in prompts:
        seen[prompt.data_source] += 1
        if limit is None or seen[prompt.data_source] <= limit:
            kept.append(prompt)
    return kept


def read_prompts(config: Config, key: str, sources: Sequence[str]) -> PromptDataset:
    if not sources:
        return PromptDataset()
    return load_prompts(
        sources,
        config.data,
        key=key,
        require_answer=plugin_checks.needs_answer(config),
        supervised=config.is_supervised,
        use=None if config.is_supervised else _row_use(config),
    )


def _row_use(config: Config) -> RowConsumers:
    function = config.reward.function
    return RowConsumers(
        maths_grader=function if plugin_checks.needs_answer(config) else None,
        has_own_reward=function is not None and function not in BUILTIN_REWARDS,
        has_turns=config.rollout.has_turns,
    )


def resolve_lengths(configs: Iterable[Config]) -> None:
    """Turns each `run.epochs` into steps. Runs with the same data read it once."""
    sizes: dict[str, int] = {}

    def count(config: Config, task: str) -> int:
        own = config.for_task(task)
        if str(own.data.train) not in sizes:
            with naming_task(task):
                sizes[str(own.data.train)] = len(read_prompts(own, "data.train", own.data.train))
        return sizes[str(own.data.train)]

    for config in configs:
        if config.run.epochs is None:
            continue
        if config.rollout.from_file:
            resolve_epochs(config, prompts=0)
        elif all(counts := [count(config, task) for task in config.task_weights]):
            resolve_epochs(config, sum(counts))


def check_data(config: Config) -> list[str]:
    """Reads what is on this machine, and says in lines what it found. A bad file raises InputError."""
    if config.rollout.from_file:
        return [_check_recorded(Path(config.rollout.from_file))]
    lines: list[str] = []
    counts, weights = [], config.task_weights
    for task, weight in weights.items():
        if task:
            share = config.rollout.prompts_per_step * weight / sum(weights.values())
            lines.append(
                f"tasks.{task}: {share:.3g} of each step's {config.rollout.prompts_per_step} prompts"
            )
        if not config.for_task(task).data.train:
            lines.append(f"{task_prefix(task)}data.train: is not set; training needs it")
        counts.append(_check_sources(config, task, "train", lines))
    if config.run.epochs and all(counts):
        resolve_epochs(config, sum(counts))
        lines.append(f"run.epochs={config.run.epochs}: the run ends at step {config.run.steps:,}")
    for task in config.task_configs:
        _check_sources(config, task, "validation", lines)
    return lines


def _check_sources(config: Config, task: str, split: str, lines: list[str]) -> int:
    """Adds to `lines`. Returns how many prompts there are, or 0 unless all sources are here."""
    own, key = config.for_task(task), f"data.{split}"
    sources = getattr(own.data, split)
    with naming_task(task):
        absent = {spec: why for spec in sources if (why := _why_absent(own, key, spec))}
        prompts = read_prompts(own, key, [spec for spec in sources if spec not in absent])
    found = list(absent.values())
    if prompts:
        found.append(f"{key}: {len(prompts):,} prompts{' in the other sources' if absent else ''}")
    lines += [task_prefix(task) + line for line in found]
    return 0 if absent else len(prompts)


def _why_absent(config: Config, key: str, spec: str) -> str | None:
    if needs_download(spec):
        return f"{key}: {spec} is not checked, since that would download it"
    try:
        open_rows(spec, config.data, key)
    except MissingFile as error:
        return f"{error} (training needs it)"
    return None


def _check_recorded(path: Path) -> str:
    from megarl.batch.rollout_files import read_rollouts

    if not path.exists():
        return f"rollout.from_file: {path}: no such file (training needs it)"
    return f"rollout.from_file: {sum(len(step.batch) for step in read_rollouts(path)):,} rows"
