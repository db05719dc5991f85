"""The environment variables of the roles that use GPUs: the Megatron models, and the engines (`rollout`)."""

from collections.abc import Mapping

from megarl.cluster.cuda_toolkit import toolkit_env
from megarl.config import Config
from megarl.errors import InputError
from megarl.utils.env_references import variable_of, with_variables

# Torch caches no CPU memory, so glibc must. Otherwise every step page-faults its activations in again.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**31}
_CPU_DEFAULTS = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={value}" for key, value in _MALLOC.items())}
_MEGATRON_DEFAULTS = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron's overlaps need kernels to start in the order of launch
    "TORCH_NCCL_HIGH_PRIORITY": "1",  # else a collective queues behind the work that it is to overlap
}
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"


def role_env(config: Config, role: str, inherited: Mapping[str, str], *, on_gpu: bool) -> dict[str, str]:
    """Returns the variables that a role's processes get on top of `inherited`, their node's environment.

    The role's own `env` overrides `cluster.env`, which overrides the node's environment, which overrides
    megarl's defaults. A `${oc.env:NAME}` stays a reference, so that its value never leaves the node.
    """
    shared = with_variables(inherited, config.cluster.env, "cluster.env")
    own = _configured_env(config, role)
    final = with_variables(shared, own, f"{role}.env")
    if not on_gpu:
        return _CPU_DEFAULTS | config.cluster.env | own
    defaults = _nccl_defaults(config)
    if role != "rollout":
        defaults |= _MEGATRON_DEFAULTS
        if not any(name in final for name in _ALLOCATOR_VARIABLES):
            # Micro-batches vary in size, and would fragment segments of a fixed size.
            defaults[_ALLOCATOR_VARIABLES[0]] = _EXPANDABLE
    env = {name: shared.get(name, value) for name, value in defaults.items()} | config.cluster.env
    if role == "rollout" and config.cluster.colocate:  # the memory saver refuses expandable segments
        for name in shared.keys() & _ALLOCATOR_VARIABLES:
            env[name] = shared[name].replace(_EXPANDABLE, "expandable_segments:False")
    return env | own | toolkit_env(final)


def to_ray_env_vars(env: Mapping[str, str]) -> dict[str, str]:
    """Rewrites each `${oc.env:NAME}` as `${NAME}`, which Ray expands on the worker's node."""
    env_vars = {}
    for name, value in env.items():
        variable = variable_of(value)
        if variable is None:
            env_vars[name] = value
        elif variable in env and not variable_of(env[variable]):  # Ray sets them in an order of its own
            env_vars[name] = env[variable]
        elif variable != name:  # else the worker inherits it anyway
            env_vars[name] = f"${{{variable}}}"
    return env_vars


def check_role_variables(config: Config) -> None:
    """Refuses a role's own variables where they would break the weight sync."""
    actor, rollout = config.actor.env, config.rollout.env
    if config.cluster.colocate:
        for name in _ALLOCATOR_VARIABLES:
            if _EXPANDABLE in rollout.get(name, ""):
                raise InputError(
                    f"rollout.env.{name}: colocated engines cannot have expandable segments, "
                    "because SGLang could not release their memory; remove that setting"
                )
    elif not config.rollout.urls:
        for name, default in _nccl_defaults(config).items():
            shared = config.cluster.env.get(name, default)
            if actor.get(name, shared) != rollout.get(name, shared):
                raise InputError(
                    f"{'actor' if name in actor else 'rollout'}.env.{name}: the actor and the engines share "
                    "an NCCL communicator and need the same value; set it in cluster.env"
                )


def _configured_env(config: Config, role: str) -> dict[str, str]:
    return getattr(config, role).env if role in ("actor", "critic", "teacher", "reference", "rollout") else {}


def _nccl_defaults(config: Config) -> dict[str, str]:
    """Returns the NCCL settings that SGLang would choose. All ranks of a communicator must agree on them."""
    options = config.rollout.sglang_options
    symmetric = options.get("enable_symm_mem")
    return {
        "NCCL_CUMEM_ENABLE": "1" if symmetric else "0",
        "NCCL_NVLS_ENABLE": "1" if symmetric or options.get("enable_nccl_nvls") else "0",
    }
