"""Fits samples into the page."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from megarl.analysis.samples import Sample

_TEXT_CHARACTERS = 1500
_NOT_SHOWN = ("sampled_tokens", "passed", "failed", "data_source", "prompt_index")


def embed(value: Any) -> bytes:
    """JSON that cannot end the element which holds it, whatever its text."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")


def choose(samples: list[Sample], budget: int) -> list[Sample]:
    """As many as fit, from each kind in turn, so that rare ones are shown too."""
    kinds = defaultdict(list)
    for sample in samples:
        kinds[sample.task, sample.truncated, sample.looping, *sample.reasons].append(sample)
    chosen: list[Sample] = []
    for sample in filter(None, chain(*zip_longest(*kinds.values()))):
        short = replace(
            sample,
            prompt_text=_shorten(sample.prompt_text),
            response_text=_shorten(sample.response_text),
            error=_shorten(sample.error),
            later=[[_shorten(text) for text in row] for row in sample.later],
        )
        if (budget := budget - len(embed(as_shown(short)))) < 0 and chosen:
            break
        chosen.append(short)
    return sorted(chosen, key=lambda sample: sample.group)


def as_shown(sample: Sample) -> dict[str, Any]:
    facts = {name: value for name, value in vars(sample).items() if value is not None}
    return {name: _rounded(value) for name, value in facts.items() if name not in _NOT_SHOWN}


def _rounded(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if math.isfinite(value) else None
    return value


def _shorten(text: str) -> str:
    if len(text) <= _TEXT_CHARACTERS + 50:
        return text
    half = _TEXT_CHARACTERS // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half} characters ...]\n{text[-half:]}"
