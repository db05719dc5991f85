"""The section `data`: where the prompts come from, and how they are read and templated."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt, model_validator

from megarl.config.migrations import with_old_defaults
from megarl.config.schema.section import OneOrMany, PathOrName, Plugin, Resume, Section, Text, Trait

DEFAULT_MAX_PIXELS = 2**25


class DataConfig(Section):
    # A resume compares the contents of the files instead of their paths, so the files may move.
    # That also catches a `prompt_key` that changes the prompts.
    train: Annotated[list[PathOrName], OneOrMany, Resume.FREE, Trait.PER_TASK] = []
    """The training prompts: a file, folder, glob or data set, or a list of them. On a resume they may have
    moved, but must hold the same prompts."""
    validation: Annotated[list[PathOrName], OneOrMany, Resume.FREE, Trait.PER_TASK] = []
    """The validation prompts, named in the same way."""
    prompt_key: Annotated[Text | None, Resume.FREE, Trait.PER_TASK] = None
    """The column that holds the prompt; a dot selects a nested field. If unset, the usual names are tried."""
    answer_key: Annotated[Text | None, Trait.PER_TASK] = None
    """The column that holds the answer. If unset, the usual names are tried."""
    image_key: Annotated[list[Text], OneOrMany, Resume.FREE, Trait.PER_TASK] = ["images", "image"]
    """The column that holds a row's images, or a list of names to try."""
    join_prompt_columns: Annotated[bool, Trait.PER_TASK] = True
    """Add the `input`, `system` and `history` columns of Alpaca's, ShareGPT's and SFT rows to the prompt."""
    answers_as_text: Annotated[bool, Trait.PER_TASK] = False
    """Convert answers that are stored as numbers or booleans to text. If off, they keep their type."""
    strict: Annotated[bool, Resume.FREE, Trait.PER_TASK] = True
    """Refuse rows that look damaged, or that the run would use only in part. If off, they cause a warning."""
    max_prompt_tokens: Annotated[PositiveInt | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """A prompt with more tokens than this, after templating, is masked. Under `sft`, the limit covers the
    whole row. If unset, the model's context length sets the limit."""
    chat_template: Annotated[bool, Trait.PER_TASK] = True
    """Apply the tokenizer's chat template. If off, a prompt's text is tokenised as it is."""
    chat_template_args: Annotated[dict[str, Any], Trait.PER_TASK] = {}
    """Arguments for the chat template, such as `{enable_thinking: false}`."""
    system_prompt: Annotated[str | None, Trait.PER_TASK, Trait.PROMPT_TEXT] = None
    """A system message for every prompt that has none."""
    prompt_suffix: Annotated[str, Trait.PER_TASK, Trait.PROMPT_TEXT] = ""
    """Text that is appended to the last user message of every prompt."""
    shuffle: Annotated[bool, Trait.PER_TASK] = True
    """Shuffle the training prompts anew for each epoch."""
    retire_above: Annotated[float | None, Field(gt=0, le=1), Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """A prompt whose last group had at least this pass rate sits out later epochs."""
    sampler: Annotated[Plugin | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """Your own function that chooses each epoch's prompts from their history, as `module:name` or
    `file.py:name`."""
    max_row_bytes: Annotated[PositiveInt, Resume.FREE, Trait.PER_TASK] = 16 * 2**20
    """A row of the data that takes more bytes than this is refused."""
    max_image_pixels: Annotated[PositiveInt, Resume.FREE, Trait.PER_TASK] = DEFAULT_MAX_PIXELS
    """An image with more pixels than this, before the model's processor resizes it, is refused."""

    @property
    def has_curriculum(self) -> bool:
        return self.retire_above is not None or self.sampler is not None

    @model_validator(mode="before")
    @classmethod
    def _complete_earlier_releases(cls, values: Any) -> Any:
        return with_old_defaults(values)
