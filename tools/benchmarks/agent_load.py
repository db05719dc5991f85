"""Measures the agents' endpoint under load, with a scripted engine that answers at once with a tool call.

The tokenizer, the template, SGLang's parser, the HTTP server and the agents' processes are real.
"""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil

from megarl.batch import Batch
from megarl.chat.messages import Message
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config, load_config
from megarl.data import Prompt
from megarl.engines.completion import Completion
from megarl.models.model_folder import model_folder
from megarl.rollout.groups import GroupSampler

AGENTS = Path(__file__).with_name("load_agents.py")
FAULTS = ("hang", "spin", "raise", "exit", "abort", "10 MB")
EPISODES = 512
EPISODES_PER_FAULT = 4
HISTORY_TOKENS = (1024, 4096, 16384, 65536, 262144)
MESSAGE_TOKENS = 256
PROTOCOLS = ("chat/completions", "responses", "messages")


class ToolCallingEngine:
    """Answers no request until `waiting` of them have arrived, which shows that episodes run at once."""

    def __init__(self, chat: ChatTokenizer, waiting: int) -> None:
        assert chat.eos is not None
        self._ids = [*chat.encode("[multiply(a=7, b=5)]"), chat.eos]
        self._missing = waiting
        self.all_waiting = asyncio.Event()
        self.cpu_times: list[float] = []  # the CPU time of this process at each request

    async def __call__(
        self, input_ids: list[int], max_tokens: int, stop: Sequence[str] = (), images: Sequence[object] = ()
    ) -> Completion:
        self.cpu_times.append(time.process_time())
        self._missing -= 1
        if self._missing == 0:
            self.all_waiting.set()
        await self.all_waiting.wait()
        return Completion(self._ids, [-1.0] * len(self._ids), False, None, 0)


def configure(agent: str) -> tuple[Config, ChatTokenizer]:
    config = load_config("cpu/agent").for_task("products")
    folder = model_folder(str(config.model.path), weights=False)
    changes: dict[str, object] = {
        "model.path": str(folder),
        "reward.function": None,
        "reward.timeout": 10,
        "rollout.agent": f"{AGENTS}:{agent}",
        "rollout.agent_args": {},
        "rollout.max_new_tokens": 4096,
        "rollout.max_turns": 32,
    }
    return config.updated(changes), ChatTokenizer(folder, config.data)


async def time_turns() -> None:
    config, chat = configure("timed")
    sampler = GroupSampler(config, 2 * max(HISTORY_TOKENS))
    await sampler.wait_until_ready()
    print("| protocol | tokens of history | extending it: ms | CPU ms | a new context: ms | CPU ms |")
    print("|---|---|---|---|---|---|")
    for protocol, tokens in itertools.product(PROTOCOLS, HISTORY_TOKENS):
        message: Message = {"role": "user", "content": "word " * (MESSAGE_TOKENS - 6)}
        messages = [message] * (tokens // MESSAGE_TOKENS)
        engine = ToolCallingEngine(chat, 1)
        batch = await sampler.run_group(Prompt(messages, data_source=protocol), 0, 1, engine)
        assert not batch.error[0], batch.error[0]
        cpu = [1e3 * (end - start) for start, end in itertools.pairwise(engine.cpu_times)]
        extending = [batch.components["extending"][0], statistics.median(cpu[5:])]
        new = [batch.components["new"][0], statistics.median(cpu[:5])]
        figures = " | ".join(f"{figure:.1f}" for figure in extending + new)
        print(f"| {protocol} | {int(batch.prompt_ids.lengths[-1]):,} | {figures} |")
    await sampler.close()


async def run_many_episodes() -> None:
    config, chat = configure("four_turns")
    sampler = GroupSampler(config, 1024)
    engine = ToolCallingEngine(chat, EPISODES)
    await sampler.wait_until_ready()
    kinds = [*FAULTS] * EPISODES_PER_FAULT + ["healthy"] * (EPISODES - EPISODES_PER_FAULT * len(FAULTS))
    prompts = [Prompt([{"role": "user", "content": "What is 7 * 5?"}], data_source=kind) for kind in kinds]
    start = time.perf_counter()
    cpu_start = time.process_time()
    groups = asyncio.gather(*(sampler.run_group(prompt, i, 1, engine) for i, prompt in enumerate(prompts)))
    await engine.all_waiting.wait()
    print(f"\n{EPISODES} episodes wait for their first turn after {time.perf_counter() - start:.1f} s")
    batch = Batch.cat(await groups)
    seconds = time.perf_counter() - start
    cpu = time.process_time() - cpu_start
    print(f"all have ended after {seconds:.1f} s, with {cpu:.1f} s of the rollout worker's CPU")
    agents = [
        child for child in psutil.Process().children(recursive=True) if "AgentHost" in str(child.cmdline())
    ]
    memory = sum(agent.memory_full_info().pss for agent in agents) / len(agents)
    print(f"an agent's process takes {memory / 2**20:.1f} MiB")
    await sampler.close()
    endings = (error.splitlines()[-1] if error else "no error" for error in batch.error)
    for (kind, ending), count in Counter(zip(batch.data_source, endings, strict=True)).items():
        print(f"{count:4} {kind}: {ending}")
    assert [bool(error) for error in batch.error] == [kind not in ("healthy", "10 MB") for kind in kinds]
    assert batch.truncated.tolist() == [kind == "10 MB" for kind in kinds]


if __name__ == "__main__":
    asyncio.run(time_turns())
    asyncio.run(run_many_episodes())
