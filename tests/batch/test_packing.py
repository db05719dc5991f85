import random

import pytest
import torch

from megarl.batch import Batch
from megarl.batch.packing import pack
from megarl.batch.partition import partition
from megarl.batch.prefix_tree import row_paths
from tests.support.branching import branching_batch, distinct_prefixes, sequences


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


def tree_batch(seed):
    """With two tokens to choose from, rows also share by chance, and some are equal."""
    return branching_batch(seed, vocab=(1, 257) if seed % 2 else range(1, 99))


def keys_seen_by_each_token(part):
    runs = (torch.arange(len(part.tokens)) if part.keys is None else part.keys).split(part.key_lengths)
    return [
        keys[: len(keys) - back].tolist()
        for keys, count in zip(runs, part.query_lengths, strict=True)
        for back in reversed(range(count))
    ]


@pytest.mark.parametrize("seed", range(24))
def test_the_mtp_layer_sees_the_same_past_without_its_first_token(seed):
    batch, cp = (tree_batch if seed % 2 else random_batch)(seed), 1 + seed % 3
    for rank in range(cp):
        part = pack(batch, share_prompts=seed % 8 > 1, cp_size=cp, cp_rank=rank, multiple=2, for_mtp=True)
        pasts = keys_seen_by_each_token(part)
        assert keys_seen_by_each_token(part.for_mtp) == [past[1:] or past for past in pasts]
        assert part.for_mtp.predecessors.tolist() == [past[-2:][0] for past in pasts]
        assert part.for_mtp.positions.tolist() == [len(past) - 2 for past in pasts]


@pytest.mark.parametrize("make", [random_batch, tree_batch])
@pytest.mark.parametrize("seed", range(40))
def test_each_output_sees_exactly_its_own_rows_past(seed, make):
    rng, batch = random.Random(seed), make(seed)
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
        for output, read, target in zip(
            part.owned_outputs.tolist(), part.output_places, part.targets.tolist(), strict=True
        ):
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


@pytest.mark.parametrize("seed", range(20))
def test_each_prefix_is_in_the_stream_once(seed):
    batch = tree_batch(seed)
    fed = [row[:-1] for row in sequences(batch)]
    assert len(pack(batch, share_prompts=True).tokens) == distinct_prefixes(fed)
    assert pack(batch, share_prompts=False).tokens.tolist() == [token for row in fed for token in row]


def test_the_example_in_the_docstrings():
    batch = Batch(group=[0, 0], prompt_ids=[[1, 2]] * 2, response_ids=[[3, 6, 7], [3, 4, 5]], reward=[0, 0])
    assert [[length for _, length in path] for path in row_paths(batch)] == [[2, 1, 2]] * 2
    packed = pack(batch, share_prompts=True)
    assert (packed.tokens.tolist(), packed.positions.tolist()) == ([1, 2, 3, 6, 4], [0, 1, 2, 3, 3])
    assert (packed.query_lengths, packed.keys.tolist()) == ([4, 1], [0, 1, 2, 3, 0, 1, 2, 4])
    assert packed.output_places.tolist() == [1, 2, 3, 1, 2, 4]
    assert packed.targets.tolist() == [3, 6, 7, 3, 4, 5]


def test_rows_that_continue_one_another_are_one_plain_sequence():
    rows = {"prompt_ids": [[1], [1, 2, 3, 4], [1, 2, 3, 4, 5, 6]], "response_ids": [[2, 3], [5], [7, 8]]}
    packed = pack(Batch(group=[0] * 3, reward=[0] * 3, **rows), share_prompts=True)
    assert (packed.tokens.tolist(), packed.query_lengths, packed.keys) == ([1, 2, 3, 4, 5, 6, 7], [7], None)
    assert (packed.output_places.tolist(), packed.targets.tolist()) == ([0, 1, 3, 5, 6], [2, 3, 5, 7, 8])


@pytest.mark.parametrize("seed", range(20))
def test_a_token_is_shared_only_if_it_was_routed_to_the_same_experts(seed):
    rng, batch = random.Random(seed), tree_batch(seed)
    routed = [[(token, int(rng.random() < 0.1)) for token in row] for row in sequences(batch)]
    batch = batch.replace(routed_experts=[[expert for _, expert in row] for row in routed])
    packed = pack(batch, share_prompts=True, expert_width=1)
    assert len(packed.tokens) == distinct_prefixes([row[:-1] for row in routed])

    stream = list(zip(packed.tokens.tolist(), packed.experts[:, 0].tolist(), strict=True))
    runs = packed.keys.split(packed.key_lengths)
    pasts = [
        keys[: end + 1]
        for keys, n in zip(runs, packed.query_lengths, strict=True)
        for end in range(len(keys) - n, len(keys))
    ]
    rows = zip(routed, batch.prompt_ids.lengths.tolist(), batch.response_mask.tolist(), strict=True)
    expected = [row[: prompt + i] for row, prompt, mask in rows for i in range(len(mask)) if mask[i]]
    assert [[stream[key] for key in pasts[read]] for read in packed.output_places] == expected
    assert sum(length for _, length in set().union(*row_paths(batch))) >= distinct_prefixes(routed)


@pytest.mark.parametrize("seed", range(20))
def test_paths_count_the_tokens_of_any_rows_of_a_group(seed):
    rng, batch = random.Random(seed), tree_batch(seed)
    paths, tokens = row_paths(batch), sequences(batch)
    for _ in range(10):
        rows = [row for row in range(len(batch)) if batch.group[row] == 1 and rng.random() < 0.5]
        edges = {edge for row in rows for edge in paths[row]}
        assert sum(length for _, length in edges) == distinct_prefixes([tokens[row] for row in rows])


def test_paths_do_not_grow_with_the_tokens():
    def sizes(repeat):
        batch = branching_batch(0)
        longer = {
            name: [row.repeat_interleave(repeat) for row in batch.fields[name].rows()]
            for name in ("prompt_ids", "response_ids", "response_mask", "logprobs")
        }
        return list(map(len, row_paths(batch.replace(**longer))))

    assert sizes(1) == sizes(500)


@pytest.mark.parametrize("seed", range(40))
def test_an_episode_is_split_only_if_it_is_over_the_budget(seed):
    rng, batch = random.Random(seed), tree_batch(seed)
    budget, tokens = rng.randint(10, 60), sequences(batch)
    plan = partition(batch, range(len(batch)), ranks=rng.randint(1, 9), budget=budget, share_prompts=True)
    parts = [set(part) for parts in plan for part in parts]
    episodes = list(zip(batch.group.tolist(), batch.episode.tolist(), strict=True))
    for episode in set(episodes):
        rows = {row for row in range(len(batch)) if episodes[row] == episode}
        fits = distinct_prefixes([tokens[row] for row in rows]) <= budget
        assert not fits or any(rows <= part for part in parts)


def test_groups_with_the_same_prompt_share_a_micro_batch():
    rows = {"prompt_ids": [[1] * 50, [2] * 50] * 2, "response_ids": [[3], [4], [5], [6]]}
    batch = Batch(group=range(4), reward=[0] * 4, **rows)
    assert sorted(partition(batch, range(4), ranks=1, budget=52, share_prompts=True)[0]) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("trees", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_partition_assigns_every_row_once_within_the_budget(seed, trees):
    rng, batch = random.Random(seed), tree_batch(seed) if trees else random_batch(seed, rows=1 + seed)
    ranks, budget, multiple, share = rng.randint(1, 4), rng.randint(1, 60), rng.randint(1, 2), seed % 3 > 0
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
