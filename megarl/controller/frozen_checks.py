"""Checks the frozen models (the teacher, and a separate reference) before any worker starts.

They score the token ids of the *student*, which is the model being trained. So each needs the student's
vocabulary, and a context long enough for its samples. The student must also stop where the teacher does.
"""

import logging
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from megarl.algorithms.roles import frozen_models, teacher_server, uses_engines
from megarl.chat.stop_tokens import read_stop_tokens
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config
from megarl.config.schema.data import DataConfig
from megarl.config.schema.frozen_models import FrozenModel, naming_model
from megarl.config.schema.tasks import naming_task
from megarl.engines.teacher_client import TeacherServer
from megarl.errors import InputError, RunError
from megarl.models.architecture import Architecture
from megarl.models.file_checks import check_tokenizer, check_weights
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder
from megarl.training.layout import adjust_layout, check_layout

log = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"<\|?(reserved_special_token_|unused)\d+\|?>")  # unused tokens may differ
_SERVER_TIMEOUT = 60
_SGLANG_STOP_TOKEN = "<|eom_id|>"  # SGLang stops at it in any model


def check_frozen_models(config: Config, files: Path, student: Architecture) -> tuple[Config, int | None]:
    """Returns the config, adjusted to these models, and the shortest of their context lengths, if any.

    `files` is the folder with the student's tokenizer.
    """
    contexts = []
    for role, frozen in frozen_models(config).items():
        with naming_model(role):
            folder = model_folder(str(frozen.model.path), weights=False)
        if frozen.model.path != config.model.path:
            check_same_tokens(role, files, folder)
            if role == "teacher":
                teacher = read_stop_tokens(folder, _without_template(folder), frozen.model.overrides)
                _check_stop_tokens(config, files, teacher.listed)
        with naming_model(role):
            model = _read_model(role, frozen, folder)
        layout, reasons = adjust_layout(role, frozen.layout.as_trainer(), model)
        for reason in reasons:
            log.warning("%s", reason)
        # The ranks adjust their own layout, but the controller needs this key to build micro-batches.
        config = config.updated({f"{role}.share_prompts": layout.share_prompts})
        context, limited_by = model.context
        _check_context(config, student, f"algorithm.{role}: its {limited_by} is {context}", context)
        contexts.append(context)
    if url := teacher_server(config):
        try:
            contexts.append(_check_server(config, url, files, student))
        except RunError as error:
            raise InputError(str(error)) from None
    return config, min(contexts, default=None)


def why_frozen_models_refuse_images(config: Config) -> str:
    """Returns "" if all of them take images."""
    for role, frozen in frozen_models(config).items():
        with naming_model(role):
            folder = model_folder(str(frozen.model.path), weights=False)
            if not read_architecture(folder, frozen.model).vision:
                return f"the {role}, {frozen.model.path}, takes only text"
    return ""


def check_same_tokens(role: str, student: Path, other: Path) -> None:
    """Each of the student's token ids must mean the same to the other model, which may have more ids."""
    with naming_model(role):
        theirs = _tokens_by_id(other)
    _compare_vocabularies(role, _tokens_by_id(student), theirs)


def within_context(config: Config, prompt_limits: dict[str, int], context: int | None) -> dict[str, int]:
    """Lowers each task's limit on prompt tokens, so that every sample fits the frozen models' context."""
    if context is None:
        return prompt_limits
    return {
        task: min(limit, context - config.for_task(task).rollout.max_new_tokens)
        for task, limit in prompt_limits.items()
    }


def largest_token_id(files: Path) -> int:
    return max(_tokenizer(files).get_vocab().values())


def _read_model(role: str, frozen: FrozenModel, folder: Path) -> Architecture:
    model = read_architecture(folder, frozen.model)
    if (folder / "tokenizer.json").is_file():
        check_tokenizer(folder, model)
    if Path(str(frozen.model.path)).is_dir():
        check_weights(folder, model, role)
    check_layout(role, frozen.layout.as_trainer(), model)
    return model


def _check_server(config: Config, url: str, files: Path, student: Architecture) -> int:
    """Checks a teacher that an SGLang server runs, and returns the longest input that it accepts."""
    server = TeacherServer(url, _SERVER_TIMEOUT, retries=False)
    tokenizer = _tokenizer(files)
    ids = sorted(tokenizer.get_vocab().values())
    # Some tokenizers drop the spaces around a token when they decode it.
    ours = {token: tokenizer.decode([token], skip_special_tokens=False).strip() for token in ids}
    theirs = {token: text.strip() for token, text in zip(ids, server.token_texts(ids), strict=True)}
    _compare_vocabularies("teacher", ours, theirs)
    special = [
        i for i, token in tokenizer.added_tokens_decoder.items() if token.special and i < student.vocab
    ]
    _check_stop_tokens(config, files, server.stop_tokens_among(special))
    longest = server.max_input_tokens()
    _check_context(config, student, f"algorithm.teacher: the server reads at most {longest} tokens", longest)
    return longest


def _compare_vocabularies(role: str, ours: Mapping[int, str], theirs: Mapping[int, str]) -> None:
    differing = [
        token
        for token, text in sorted(ours.items())
        if theirs.get(token) != text and not (token in theirs and _PLACEHOLDER.fullmatch(text))
    ]
    if differing:
        first = differing[0]
        meaning = repr(theirs[first]) if first in theirs else "unknown"
        raise InputError(
            f"algorithm.{role}: its tokenizer must agree with that of model.path, but {len(differing):,} of "
            f"{len(ours):,} ids differ: {first} is {ours[first]!r} to the model, and {meaning} to the {role}"
        )


def _check_stop_tokens(config: Config, files: Path, teacher_stops: Set[int]) -> None:
    """Refuses a student that would sample past the teacher's end of a turn.

    The teacher would reward that token and penalise the student's own EOS, so responses would never end.
    """
    if not uses_engines(config):
        return
    for task, task_config in config.task_configs.items():
        with naming_task(task):
            chat = ChatTokenizer(files, task_config.data)
            stops = read_stop_tokens(files, chat, config.model.overrides).ids
            names = {token: chat.decode([token], special=True) for token in sorted(teacher_stops - stops)}
            if missing := [token for token, name in names.items() if name != _SGLANG_STOP_TOKEN]:
                raise InputError(
                    f"algorithm.teacher: it stops at {names[missing[0]]!r} (id {missing[0]}) and the model "
                    "does not, so the model could learn never to finish; set "
                    f"model.overrides.eos_token_id={str([*sorted(stops), *missing]).replace(' ', '')}"
                )


def _check_context(config: Config, student: Architecture, limit: str, context: int) -> None:
    if context >= student.context[0] or not uses_engines(config):
        return
    tasks = config.task_configs.values()
    longest = max((task.data.max_prompt_tokens or 1) + task.rollout.max_new_tokens for task in tasks)
    if longest > context:
        raise InputError(
            f"{limit}, and a sample may take {longest} tokens; "
            "lower data.max_prompt_tokens or rollout.max_new_tokens"
        )


def _tokens_by_id(folder: Path) -> dict[int, str]:
    return {token_id: token for token, token_id in _tokenizer(folder).get_vocab().items()}


def _tokenizer(folder: Path) -> Any:
    return _without_template(folder).tokenizer


def _without_template(folder: Path) -> ChatTokenizer:
    return ChatTokenizer(folder, DataConfig(chat_template=False))
