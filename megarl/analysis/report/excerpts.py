"""Chooses and shortens the samples that the report's page shows, so that the file stays small."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from megarl.analysis.samples import SampleSummary

_MAX_TEXT_CHARACTERS = 1500
_FIELDS_NOT_SHOWN = ("sampled_tokens", "correct", "grading_failed", "data_source", "prompt_index")


def choose_samples(samples: list[SampleSummary], max_bytes: int) -> list[SampleSummary]:
    """Returns as many samples as fit, and at least one, with their long texts shortened.

    Samples of one kind share their task, their ending and their mask reasons. It takes one of each kind in
    turn, so that rare kinds are shown too.
    """
    by_kind = defaultdict(list)
    for sample in samples:
        ending = sample.truncated, sample.looping, sample.out_of_turns
        by_kind[sample.task, ending, *sample.reasons].append(sample)
    in_turn = filter(None, chain(*zip_longest(*by_kind.values())))
    chosen: list[SampleSummary] = []
    used_bytes = 0
    for sample in in_turn:
        shortened = replace(
            sample,
            prompt_text=_shorten(sample.prompt_text),
            response_text=_shorten(sample.response_text),
            error=_shorten(sample.error),
            later=[[_shorten(text) for text in row] for row in sample.later],
        )
        used_bytes += len(json_for_html(sample_for_page(shortened)))
        if used_bytes > max_bytes and chosen:
            break
        chosen.append(shortened)
    return sorted(chosen, key=lambda sample: sample.group)


def sample_for_page(sample: SampleSummary) -> dict[str, Any]:
    return {
        name: _round_for_json(value)
        for name, value in vars(sample).items()
        if value is not None and name not in _FIELDS_NOT_SHOWN
    }


def json_for_html(value: Any) -> bytes:
    """Returns JSON without any `<`, so that no text in it can end the `<script>` element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")


def _round_for_json(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if math.isfinite(value) else None
    return value


def _shorten(text: str) -> str:
    if len(text) <= _MAX_TEXT_CHARACTERS + 50:  # cutting less would save no more than the notice takes
        return text
    half = _MAX_TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters ...]\n{text[-half:]}"
