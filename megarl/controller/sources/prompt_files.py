"""What the sources that read `data.train` share: reading every task's prompts, and describing them."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction

from megarl.chat.images import ImageStore
from megarl.chat.placeholders import ImageSupport
from megarl.config import Config
from megarl.config.schema.tasks import naming_task, task_prefix
from megarl.controller.frozen_checks import why_frozen_models_refuse_images
from megarl.controller.sources.source import Source, SourceData
from megarl.data import Prompt, PromptCursor, fingerprint_of_tasks
from megarl.data.dataset import PromptDataset
from megarl.data.formats.opening import MissingFile, needs_download, open_shards
from megarl.errors import InputError
from megarl.rollout.image_support import open_image_store


class PromptFileSource(Source):
    @classmethod
    @abstractmethod
    def load_files(
        cls, config: Config, key: str, files: Sequence[str], images: ImageStore | None = None
    ) -> PromptDataset:
        """Reads the files that `key` names. `config` is that of their task.

        Without a store for the `images`, they are only checked.
        """

    @classmethod
    def read_files(
        cls, config: Config, key: str, files: Sequence[str], images: ImageStore | None = None
    ) -> PromptDataset:
        return cls.load_files(config, key, files, images) if files else PromptDataset()

    @classmethod
    def read_tasks(cls, config: Config, support: ImageSupport | None, *, train: bool = True) -> SourceData:
        """Every task's validation prompts and, with `train`, the training prompts of those with a weight."""
        training: dict[str, Sequence[Prompt]] = {}
        validation: list[Prompt] = []
        refusal = why_frozen_models_refuse_images(config) if support and train else ""
        for task, task_config in config.task_configs.items():
            trains = train and task in config.task_weights
            images = open_image_store(task_config, support, refusal)
            with naming_task(task):
                held_out = cls.read_files(task_config, "data.validation", task_config.data.validation, images)
                prompts = cls.read_files(
                    task_config, "data.train", task_config.data.train if trains else [], images
                )
            prompts.task = held_out.task = task
            validation += _first_of_each_data_source(held_out, task_config.validation.max_prompts)
            if trains:
                training[task] = prompts
        steps = Fraction(sum(map(len, training.values())), config.rollout.prompts_per_step)
        return SourceData(fingerprint_of_tasks(training), steps, training, validation)

    @classmethod
    def count_steps_per_epoch(cls, config: Config, prompt_counts: dict[str, int]) -> Fraction | None:
        counts = []
        for task in config.task_weights:
            task_config = config.for_task(task)
            files = task_config.data.train
            if str(files) not in prompt_counts:
                with naming_task(task):
                    prompt_counts[str(files)] = len(cls.read_files(task_config, "data.train", files))
            counts.append(prompt_counts[str(files)])
        return Fraction(sum(counts), config.rollout.prompts_per_step) if all(counts) else None

    @classmethod
    def describe_data(cls, config: Config) -> tuple[Config, list[str]]:
        lines: list[str] = []
        counts = []
        batch_size, weights = config.rollout.prompts_per_step, config.task_weights
        for task, weight in weights.items():
            if task:
                share = batch_size * weight / sum(weights.values())
                lines.append(f"tasks.{task}: {share:.3g} of each step's {batch_size} prompts")
            if not config.for_task(task).data.train:
                lines.append(f"{task_prefix(task)}data.train: is not set; training needs it")
            count, found = cls._describe_split(config, task, "train")
            counts.append(count)
            lines += found
        if config.run.epochs and all(counts):
            config = config.with_epochs_resolved(Fraction(sum(counts), batch_size))
            lines.append(f"run.epochs={config.run.epochs}: the run ends at step {config.run.steps:,}")
        for task in config.task_configs:
            lines += cls._describe_split(config, task, "validation")[1]
        return config, lines

    @classmethod
    def _describe_split(cls, config: Config, task: str, split: str) -> tuple[int, list[str]]:
        """The number of prompts, which is 0 unless all files are on this machine, and lines about them."""
        task_config, key = config.for_task(task), f"data.{split}"
        files = getattr(task_config.data, split)
        with naming_task(task):
            absent = {file: why for file in files if (why := _why_absent(task_config, key, file))}
            prompts = cls.read_files(task_config, key, [file for file in files if file not in absent])
        lines = list(absent.values())
        if prompts:
            lines.append(f"{key}: {len(prompts):,} prompts{' in the other sources' if absent else ''}")
        return 0 if absent else len(prompts), [task_prefix(task) + line for line in lines]


def require_training_files(config: Config) -> None:
    for task in config.task_weights:
        if not config.for_task(task).data.train:
            raise InputError(f"{task_prefix(task)}data.train: is required")


def prompts_of_task(data: SourceData, task: str) -> Iterator[Prompt]:
    """Its training prompts, then its validation prompts."""
    yield from data.train.get(task, ())
    yield from (prompt for prompt in data.validation if prompt.task == task)


def make_cursors(config: Config, data: SourceData) -> dict[str, PromptCursor]:
    """For each task, the order in which the run visits its prompts."""
    return {
        task: PromptCursor(prompts, config.run.seed, config.for_task(task).data.shuffle)
        for task, prompts in data.train.items()
    }


def _first_of_each_data_source(prompts: Sequence[Prompt], limit: int | None) -> list[Prompt]:
    seen = Counter[str]()
    kept = []
    for prompt in prompts:
        seen[prompt.data_source] += 1
        if limit is None or seen[prompt.data_source] <= limit:
            kept.append(prompt)
    return kept


def _why_absent(config: Config, key: str, file: str) -> str | None:
    if needs_download(file):
        return f"{key}: {file} is not checked, since that would download it"
    try:
        open_shards(file, config.data, key)
    except MissingFile as error:
        return f"{error} (training needs it)"
    return None
