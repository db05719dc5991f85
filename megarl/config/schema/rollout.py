"""The section `rollout`: how responses are sampled, and the SGLang engines that sample them."""

from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.section import (
    EnvVariables,
    LocalPath,
    OneOrMany,
    Plugin,
    PluginArguments,
    Resume,
    Section,
    Text,
    TopP,
    Trait,
)


class RolloutConfig(Section):
    prompts_per_step: Annotated[PositiveInt, Resume.ADJUSTABLE] = 32
    """The number of prompts in a step's batch. Each gives one group of samples. A resume cannot change it
    while `run.epochs` is set."""
    samples_per_prompt: Annotated[PositiveInt, Resume.ADJUSTABLE] = 8
    """The number of responses sampled for each prompt, which is the size of a group."""
    max_new_tokens: Annotated[PositiveInt, Resume.ADJUSTABLE, Trait.PER_TASK] = 1024
    """The length limit of a response. In an episode, it covers all turns and their observations together."""
    temperature: Annotated[PositiveFloat, Resume.ADJUSTABLE] = 1.0
    """The sampling temperature. The trainer computes its log-probs at the same temperature."""
    top_p: Annotated[TopP, Resume.ADJUSTABLE] = 1.0
    """The threshold of nucleus sampling. Log-probs are still computed over the whole vocabulary."""
    top_k: Annotated[PositiveInt | None, Resume.ADJUSTABLE] = None
    """Sample only from this many of the likeliest tokens, in validation too. If unset, from all."""
    stop: Annotated[list[Text], OneOrMany, Resume.ADJUSTABLE, Trait.PER_TASK, Trait.PROMPT_TEXT] = []
    """Stop strings, which end a response or a turn."""
    keep_stop_tokens: Annotated[bool | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """Keep the tokens of a stop string, instead of replacing them with EOS. If unset, this is on with an
    environment or agent."""
    environment: Annotated[Plugin | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """The class of a multi-turn environment, as `module:Class` or `file.py:Class`."""
    environment_args: PluginArguments = {}
    """Keyword arguments for the environment."""
    agent: Annotated[Plugin | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """A function that runs an episode by calling the model through OpenAI's or Anthropic's API, as
    `module:name` or `file.py:name`."""
    agent_args: PluginArguments = {}
    """Keyword arguments for the agent."""
    agent_models: Annotated[
        dict[str, Literal["train", "serve"]], Resume.ADJUSTABLE, Trait.PER_TASK, Trait.NO_SECRETS
    ] = {}
    """For an agent that asks for several model names: which of them train, and which are only served."""
    agent_host: Annotated[Text, Resume.FREE] = "127.0.0.1"
    """The address on which the agents' endpoint listens. `0.0.0.0` lets other hosts reach it."""
    max_turns: Annotated[PositiveInt, Resume.ADJUSTABLE, Trait.PER_TASK] = 8
    """The most turns that the model may take in an episode."""
    max_episodes: Annotated[PositiveInt, Resume.FREE, Trait.PER_TASK] = 512
    """The most episodes that run at once for each engine. Each has a process of its own."""
    tool_call_parser: Annotated[Text | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """The name of one of SGLang's tool-call parsers. If unset, megarl picks the one that can read the chat
    template's tool calls."""
    reasoning_parser: Annotated[Text | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """The name of one of SGLang's reasoning parsers. If unset, SGLang picks one for the chat template."""
    max_staleness: Annotated[NonNegativeInt, Resume.ADJUSTABLE] = 0
    """How many weight versions older than the actor a sample may be. Above 0, training is asynchronous: the
    engines sample for later steps while the actor trains."""
    order: Annotated[Literal["prompt", "ready"], Resume.ADJUSTABLE] = "prompt"
    """Whether groups train in the order of their prompts, or as soon as they are ready, as far as
    `max_staleness` allows."""
    engines: Annotated[PositiveInt | None, Resume.FREE] = None
    """The number of SGLang servers to launch. If unset, one; with `cluster.colocate` on GPUs, as many as fill
    the actor's GPUs."""
    tp: Annotated[PositiveInt, Resume.FREE] = 1
    """Each engine's tensor-parallel size. It is independent of the actor's."""
    urls: Annotated[list[Text], OneOrMany, Resume.FREE] = []
    """SGLang servers that are already running, to use instead of launching any. Their weights are
    overwritten."""
    sglang: Annotated[dict[str, Any], Resume.FREE, Trait.RESOLVED_BY_WORKERS] = {}
    """Options for the SGLang server, such as `{mem_fraction_static: 0.7}`."""
    env: EnvVariables = {}
    """Environment variables for the engines. They override those of `cluster.env`."""
    sync: Annotated[Literal["auto", "full", "delta"], Resume.FREE] = "auto"
    """Whether a weight sync sends all weights, or only those that changed. `auto` times both and uses the
    faster."""
    quantization: Annotated[Literal["none", "fp8"], Resume.FREE] = "none"
    """With `fp8`, the engines hold block-FP8 weights, which are quantised during the weight sync."""
    speculation: Annotated[Literal["none", "mtp"], Resume.FREE] = "none"
    """With `mtp`, the engines draft tokens with the model's multi-token prediction layer. Samples and
    log-probs are still the policy's."""
    sync_bucket_mb: Annotated[PositiveFloat, Resume.FREE] = 512
    """The size of one message of a weight sync, in MiB. A larger tensor is sent in a message of its own."""
    store_experts: Annotated[bool, Resume.FREE] = False
    """Under routing replay, also write the engines' expert choices to the rollout files. They take far more
    space than everything else."""
    from_file: Annotated[LocalPath | None, Resume.FREE] = None
    """Train on the whole of this rollout file at every step. The run then needs no data, reward or engine."""

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.agent)

    @property
    def sglang_options(self) -> dict[str, Any]:
        """`sglang`, with names such as `--mem-fraction-static` spelt as `mem_fraction_static`."""
        return {key.lstrip("-").replace("-", "_"): value for key, value in self.sglang.items()}
