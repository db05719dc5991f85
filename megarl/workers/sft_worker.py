"""The worker that templates and tokenises a data set's conversations, and stores the tokens."""

from pathlib import Path

from megarl.batch import Batch
from megarl.cluster.object_store import store
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.data.prompt import Prompt
from megarl.rollout.sft_rows import SFTRow, SFTRowBuilder

_NO_TOKENS = SFTRow([], [], [])


class SFTWorker:
    def __init__(self, config: Config, folder: Path, context: int) -> None:
        """`context` is the longest row that the model takes."""
        tasks = config.task_configs.items()
        self._examples = {task: SFTRowBuilder(folder, own.data, config.run.dir) for task, own in tasks}
        self._limits = {task: min(own.data.max_prompt_tokens or context, context) for task, own in tasks}

    def prepare(self, prompts: dict[int, Prompt]) -> Batch:
        """From the conversations by their groups' ids. Each is one episode."""
        return store(Batch.cat([self._episode(group, prompt) for group, prompt in prompts.items()]))

    def _episode(self, group: int, prompt: Prompt) -> Batch:
        examples = self._examples[prompt.task]
        with naming_task(prompt.task):
            rows = (
                [examples.tokenize(text) for text in examples.render(prompt)]
                if prompt.loss_multiplier
                else []
            )
        trains = bool(rows) and max(map(len, rows)) <= self._limits[prompt.task]
        rows = rows if trains else [_NO_TOKENS]
        shared = {
            "group": group,
            "episode": 0 if len(rows) > 1 else -1,
            "reward": 0.0,
            "loss_multiplier": prompt.loss_multiplier if trains else 0.0,
            "prompt_index": prompt.index,
            "data_source": prompt.data_source,
            "task": prompt.task,
        }
        return Batch(
            prompt_ids=[row.prompt_ids for row in rows],
            response_ids=[row.response_ids for row in rows],
            response_mask=[row.response_mask for row in rows],
            prompt_text=[examples.chat.decode(row.prompt_ids) for row in rows],
            response_text=[examples.chat.decode(row.response_ids) for row in rows],
            **{name: [value] * len(rows) for name, value in shared.items()},
        )
