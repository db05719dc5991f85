"""Rows whose tokens form prefix trees, as agents leave them."""

import random

from megarl.batch import Batch


def branching_batch(seed, groups=2, episodes=3, vocab=range(3, 61), longest=6):
    """Each row continues some part of an earlier one, in its prompt or unsampled in its response."""
    rng, rows = random.Random(seed), []

    def tokens():
        return [rng.choice(vocab) for _ in range(rng.randint(1, longest))]

    system = tokens()
    for group in range(groups):
        prompt = system + tokens()
        for episode in range(episodes):
            contexts, reward = [prompt], rng.random()
            for _ in range(rng.randint(1, 4)):
                context = rng.choice(contexts)
                in_prompt = rng.choice([len(context), rng.randint(1, len(context))])
                turn = tokens()
                mask = [False] * (len(context) - in_prompt) + [True] + [rng.random() < 0.8 for _ in turn[1:]]
                whole = context + turn
                rows.append((group, episode, whole[:in_prompt], whole[in_prompt:], mask, reward))
                contexts += [whole, whole + tokens(), whole[: rng.randint(1, len(whole))], tokens()]
    rng.shuffle(rows)
    names = ("group", "episode", "prompt_ids", "response_ids", "response_mask", "reward")
    return Batch(**dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))


def sequences(batch):
    return [p + r for p, r in zip(batch.prompt_ids.tolist(), batch.response_ids.tolist(), strict=True)]


def distinct_prefixes(rows):
    """How many tokens their prefix tree has."""
    return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
