"""The worker that tokenises conversations for supervised fine-tuning, and puts them in Ray's object store."""

from pathlib import Path

from megarl.batch import Batch
from megarl.cluster.object_store import store_batch
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.data.prompt import Prompt
from megarl.rollout.image_support import read_image_support
from megarl.rollout.sft_rows import SFTRow, SFTRowBuilder

_EMPTY_ROW = SFTRow([], [], [])


class SFTWorker:
    def __init__(self, config: Config, folder: Path, context_length: int) -> None:
        self._builders: dict[str, SFTRowBuilder] = {}
        self._max_row_tokens: dict[str, int] = {}
        images = read_image_support(folder, config.model)
        for task, task_config in config.task_configs.items():
            data = task_config.data
            self._builders[task] = SFTRowBuilder(folder, data, config.run.dir, images)
            self._max_row_tokens[task] = min(data.max_prompt_tokens or context_length, context_length)

    def prepare(self, prompts: dict[int, Prompt]) -> Batch:
        """Returns the rows of the conversations, given by group id. Each is a group of one episode."""
        return store_batch(Batch.cat([self._to_batch(group, prompt) for group, prompt in prompts.items()]))

    def _to_batch(self, group: int, prompt: Prompt) -> Batch:
        """A conversation that is too long, or has a loss multiplier of 0, becomes one empty, masked row."""
        builder = self._builders[prompt.task]
        rows = []
        if prompt.loss_multiplier:
            with naming_task(prompt.task):
                rows = [builder.tokenize(text) for text in builder.render(prompt)]
        trains = bool(rows) and max(map(len, rows)) <= self._max_row_tokens[prompt.task]
        if not trains:
            rows = [_EMPTY_ROW]
        same_on_all_rows = {
            "group": group,
            "episode": 0 if len(rows) > 1 else -1,  # -1 marks a row that is an episode by itself
            "reward": 0.0,
            "loss_multiplier": prompt.loss_multiplier if trains else 0.0,
            "prompt_index": prompt.index,
            "data_source": prompt.data_source,
            "task": prompt.task,
        }
        return Batch(
            prompt_ids=[row.prompt_ids for row in rows],
            response_ids=[row.response_ids for row in rows],
            images=[[image.path for image in row.images] for row in rows],
            image_spans=[[(image.start, image.stop) for image in row.images] for row in rows],
            response_mask=[row.response_mask for row in rows],
            prompt_text=[builder.chat.decode(row.prompt_ids) for row in rows],
            response_text=[builder.chat.decode(row.response_ids) for row in rows],
            **{name: [value] * len(rows) for name, value in same_on_all_rows.items()},
        )
