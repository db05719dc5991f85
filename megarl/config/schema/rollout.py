"""The keys of `rollout`."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.fields import LocalPath, OneOrMany, Plugin, Section, Text, TopP


class RolloutConfig(Section):
    prompts_per_step: PositiveInt = 32
    """Groups in a step's batch."""
    samples_per_prompt: PositiveInt = 8
    """Responses in a group."""
    max_new_tokens: PositiveInt = 1024
    """The cap on a response: all turns together, with their observations."""
    temperature: PositiveFloat = 1.0
    """Of sampling, and of the trainer's log-probs."""
    top_p: TopP = 1.0
    """Nucleus sampling. Log-probs are those of the whole distribution."""
    top_k: PositiveInt | None = None
    """Sample among so many likeliest tokens, in validation too; among all if unset."""
    stop: Annotated[list[Text], OneOrMany] = []
    """Strings that end a response, or a turn."""
    keep_stop_tokens: bool | None = None
    """Keep a stop string's tokens instead of putting EOS in their place. If unset, on with several turns."""
    environment: Plugin | None = None
    """A multi-turn environment class: `module:Name` or `file.py:Name`."""
    environment_args: dict[str, Any] = {}
    """Keyword arguments for the environment."""
    agent: Plugin | None = None
    """A function that plays an episode through an OpenAI endpoint: `module:name` or `file.py:name`."""
    agent_args: dict[str, Any] = {}
    """Keyword arguments for the agent."""
    agent_host: Text = "127.0.0.1"
    """The address on which the agents' endpoint listens. `0.0.0.0` lets other hosts reach it."""
    max_turns: PositiveInt = 8
    """The most turns that the model takes in an episode."""
    max_episodes: PositiveInt = 512
    """The most agents or environments that run at once beside an engine, a process each."""
    tool_call_parser: Text | None = None
    """One of SGLang's tool-call parsers. If unset, the one that reads what the chat template writes."""
    reasoning_parser: Text | None = None
    """One of SGLang's reasoning parsers. If unset, the one that SGLang picks for the chat template."""
    max_staleness: NonNegativeInt = 0
    """How many weight versions a sample may lag behind. Above 0, the engines work ahead of the actor."""
    order: Literal["prompt", "ready"] = "prompt"
    """Train groups in the order of their prompts, or as they finish, as far as `max_staleness` allows."""
    engines: PositiveInt | None = None
    """How many SGLang servers to launch. If unset, one; colocated on GPUs, as many as fill the actor's."""
    tp: PositiveInt = 1
    """Each engine's tensor parallelism, whatever the trainer's."""
    urls: Annotated[list[Text], OneOrMany] = []
    """Running SGLang servers to use instead of launching any. Their weights are replaced."""
    sglang: dict[str, Any] = {}
    """Passed to the SGLang server, such as `{mem_fraction_static: 0.7}`."""
    env: dict[str, str] = {}
    """Environment variables for the engines, over those of `cluster.env`."""
    sync: Literal["auto", "full", "delta"] = "auto"
    """Send the engines all weights, or only those that changed. `auto` times both and takes the faster."""
    quantization: Literal["none", "fp8"] = "none"
    """With `fp8`, the engines hold block-FP8 weights, which are quantised as they are sent."""
    sync_bucket_mb: PositiveFloat = 512
    """The size of a weight-sync message, in MiB. A larger tensor goes alone."""
    store_experts: bool = False
    """Write the engines' choices of experts into the rollout files. They are far larger than the rest."""
    from_file: LocalPath | None = None
    """Train on this rollout file, whole, at every step. Needs no data, reward or engine."""

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.agent)

    @property
    def sglang_options(self) -> dict[str, Any]:
        """`sglang`, spelt with underscores."""
        return {key.lstrip("-").replace("-", "_"): value for key, value in self.sglang.items()}
