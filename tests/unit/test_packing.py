import random

import pytest
import torch

from megarl.batch import Batch
from megarl.batch.packing import pack
from megarl.batch.partition import partition


def random_batch(seed, rows=None, longest=12):
    rng = random.Random(seed)
    prompts = [[rng.randrange(1, 99) for _ in range(rng.randint(1, longest))] for _ in range(3)]
    responses = [
        [rng.randrange(1, 99) for _ in range(rng.randint(1, longest))]
        for _ in range(rows or rng.randint(1, 9))
    ]
    return Batch(
        group=[0] * len(responses),
        prompt_ids=[rng.choice(prompts) for _ in responses],
        response_ids=responses,
        response_mask=[[rng.random() < 0.8 for _ in response] for response in responses],
        reward=[0] * len(responses),
    )


@pytest.mark.parametrize("seed", range(40))
def test_each_output_sees_exactly_its_own_rows_past(seed):
    rng, batch = random.Random(seed), random_batch(seed)
    cp, multiple, read_end = rng.choice([1, 2, 3]), rng.choice([1, 2, 4]), rng.random() < 0.5
    options = {"share_prompts": seed % 4 > 0, "cp_size": cp, "multiple": multiple, "read_end": read_end}
    parts = [pack(batch, cp_rank=rank, **options) for rank in range(cp)]
    assert len({len(part.tokens) for part in parts}) == 1 and len(parts[0].tokens) % multiple == 0

    tokens, positions = (
        torch.cat([getattr(part, name) for part in parts]) for name in ("tokens", "positions")
    )
    seen = {}
    for part in parts:
        runs = (torch.arange(len(tokens)) if part.keys is None else part.keys).split(part.key_lengths)
        visible = [
            keys[: len(keys) - back]
            for keys, n in zip(runs, part.query_lengths, strict=True)
            for back in reversed(range(n))
        ]
        assert [tokens[keys[-1]] for keys in visible] == part.tokens.tolist()
        for output, read, target in zip(part.owned.tolist(), part.reads, part.targets.tolist(), strict=True):
            assert output not in seen and positions[visible[read]].tolist() == list(range(len(visible[read])))
            seen[output] = [*tokens[visible[read]].tolist(), target]

    rows = list(
        zip(batch.prompt_ids.tolist(), batch.response_ids.tolist(), batch.response_mask.tolist(), strict=True)
    )
    expected = [p + r[: i + 1] for p, r, mask in rows for i in range(len(r)) if mask[i]]
    expected += [[*p, *r, 0] for p, r, _ in rows if read_end]
    assert seen == dict(enumerate(expected))


def test_replayed_experts_stay_with_their_tokens():
    batch = random_batch(0, rows=8)
    rows = zip(batch.prompt_ids.tolist(), batch.response_ids.tolist(), strict=True)
    batch = batch.replace(
        routed_experts=[[e for token in p + r for e in (token, token + 100)] for p, r in rows]
    )
    part = pack(batch, share_prompts=True, cp_size=2, cp_rank=0, multiple=16, expert_width=2)
    assert part.experts.tolist() == [
        [token, token + 100] if token else [-1, -1] for token in part.tokens.tolist()
    ]


@pytest.mark.parametrize("seed", range(40))
def test_partition_deals_every_row_once_within_the_budget(seed):
    rng, batch = random.Random(seed), random_batch(seed, rows=1 + seed)
    ranks, budget, multiple, share = rng.randint(1, 4), rng.randint(1, 60), rng.randint(1, 2), seed % 2 == 0
    rows = [row for row in range(len(batch)) if rng.random() < 0.8]
    plan = partition(batch, rows, ranks=ranks, budget=budget, multiple=multiple, share_prompts=share)
    assert sorted(row for parts in plan for part in parts for row in part) == rows
    assert len(plan) == ranks and len({len(parts) for parts in plan}) == 1
    assert plan[0] and len(plan[0]) % multiple == 0
    for part in (part for parts in plan for part in parts if len(part) > 1):
        assert len(pack(batch.select(part), share_prompts=share).tokens) <= budget


def test_partition_balances_ranks():
    batch = random_batch(0, rows=400, longest=300)
    lengths = batch.prompt_ids.lengths + batch.response_ids.lengths
    plan = partition(batch, range(400), ranks=8, budget=2000)
    loads = [sum(int(lengths[part].sum()) for part in parts) for parts in plan]
    assert max(loads) < 1.05 * min(loads)
