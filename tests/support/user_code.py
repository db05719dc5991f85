"""What a user would write, for the tiny models' vocabulary."""

from megarl.envs import Step


def flagging_reward(data_source, solution_str, ground_truth, extra_info):
    """Asks for a mask on every response that starts with an even word."""
    numbers = [int(word[1:]) for word in solution_str.split()]
    even = bool(numbers) and numbers[0] % 2 == 0
    return {
        "score": sum(numbers) % 7 / 7,
        "extra_info": {"words": len(numbers), "acc": sum(numbers) % 7 > 0},
        "instance_config": {"mask_sample": even},
    }


def group_reward(solution_strs, step, is_validation):
    """Ranks the responses by their text."""
    told = {"size": len(solution_strs), "step": step, "validating": is_validation}
    return [{"score": sorted(solution_strs).index(text) * step, **told} for text in solution_strs]


def broken_reward(data_source, solution_str, ground_truth, extra_info):
    raise KeyError("no such judge")


class Echo:
    async def reset(self, prompt):
        return prompt.messages

    async def step(self, turn):
        words = turn.text.split()
        if "w13" in words:
            raise ValueError("unlucky")
        return Step(observation="w5 w6", reward=len(set(words)) % 3, mask_sample="w14" in words)
