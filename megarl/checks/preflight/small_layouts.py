"""A trainer's parallelism, in twos."""

from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.training.layout import check_layout

KINDS = ("tp", "pp", "cp", "dp", "vpp", "ep", "etp")
_TAKE_RANKS = KINDS[:4]  # the others divide what these have made


def small_layouts(real: TrainerConfig, model: Architecture, ranks: int) -> list[dict[str, Any]]:
    """Two, of at most so many ranks. The second has the kinds of `real` that the first had no room for."""
    wanted = kinds_of(real.model_dump())
    first = _fill(wanted, model, ranks)
    missing = [kind for kind in wanted if first[kind] == 1]
    if not missing:
        return [first, first]
    # A kind that takes no ranks may need those of one that the first had too.
    others = [kind for kind in wanted if kind not in missing]
    alone = _fill(missing + [kind for kind in others if kind not in _TAKE_RANKS], model, ranks)
    return [
        first,
        alone if all(alone[kind] > 1 for kind in missing) else _fill(missing + others, model, ranks),
    ]


def kinds_of(layout: dict[str, Any]) -> list[str]:
    return [kind for kind in KINDS if (layout[kind] or 1) > 1]


def _fill(wanted: list[str], model: Architecture, ranks: int) -> dict[str, Any]:
    layout: dict[str, Any] = dict.fromkeys(KINDS, 1) | {"first_stage_layers": None, "last_stage_layers": None}
    for kind in sorted(wanted, key=lambda kind: kind not in _TAKE_RANKS):
        if _fits(TrainerConfig.model_validate(layout | {kind: 2}), model, ranks):
            layout[kind] = 2
    return layout


def _fits(layout: TrainerConfig, model: Architecture, ranks: int) -> bool:
    stage = layout.tp * layout.cp * (layout.dp or 1)
    if stage * layout.pp > ranks or stage % (layout.ep * layout.etp):
        return False
    try:
        check_layout("actor", layout, model)
    except InputError:
        return False
    return True
