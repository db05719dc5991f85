"""The environment variables of the roles that compute: Megatron's models, and the engines as `rollout`."""

from collections.abc import Mapping

from megarl.cluster.cuda_toolkit import toolkit_env
from megarl.config import Config
from megarl.errors import InputError
from megarl.utils.env_references import variable_of, with_variables

# Torch caches no CPU memory, so glibc must: else every step faults its activations in anew.
_MALLOC = {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**31}
_ON_CPU = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={value}" for key, value in _MALLOC.items())}
_OF_TRAINERS = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron's overlaps need kernels to start in the order of launch
    "TORCH_NCCL_HIGH_PRIORITY": "1",  # else a collective queues behind the work that it is to overlap
}
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_EXPANDABLE = "expandable_segments:True"


def role_env(config: Config, role: str, inherited: Mapping[str, str], *, on_gpu: bool) -> dict[str, str]:
    """What a role's processes get on top of `inherited`, their node's environment.

    A default yields to the node's environment, that to `cluster.env`, and that to the role's own `env`.
    References stay references, so that their values never leave the node.
    """
    shared = with_variables(inherited, config.cluster.env, "cluster.env")
    own = _own_env(config, role)
    final = with_variables(shared, own, f"{role}.env")
    if not on_gpu:
        return _ON_CPU | config.cluster.env | own
    defaults = _nccl_defaults(config)
    if role != "rollout":
        defaults |= _OF_TRAINERS
        if not any(name in final for name in _ALLOCATOR):
            defaults[_ALLOCATOR[0]] = _EXPANDABLE  # micro-batches of all sizes would fragment fixed ones
    env = {name: shared.get(name, value) for name, value in defaults.items()} | config.cluster.env
    if role == "rollout" and config.cluster.colocate:  # the memory saver refuses expandable segments
        for name in shared.keys() & _ALLOCATOR:
            env[name] = shared[name].replace(_EXPANDABLE, "expandable_segments:False")
    return env | own | toolkit_env(final)


def for_ray(env: Mapping[str, str]) -> dict[str, str]:
    """Writes each reference as `${NAME}`, which Ray expands on the worker's node."""
    spelt = {}
    for name, value in env.items():
        variable = variable_of(value)
        if variable is None:
            spelt[name] = value
        elif variable in env and not variable_of(env[variable]):  # Ray sets them in an order of its own
            spelt[name] = env[variable]
        elif variable != name:  # else the worker inherits it anyway
            spelt[name] = f"${{{variable}}}"
    return spelt


def check_variables(config: Config) -> None:
    """Refuses a role's own variables where they would break the weight sync."""
    actor, rollout = config.actor.env, config.rollout.env
    if config.cluster.colocate:
        for name in _ALLOCATOR:
            if _EXPANDABLE in rollout.get(name, ""):
                raise InputError(f"rollout.env.{name}: colocated engines cannot have expandable segments")
    elif not config.rollout.urls:
        for name, default in _nccl_defaults(config).items():
            shared = config.cluster.env.get(name, default)
            if actor.get(name, shared) != rollout.get(name, shared):
                raise InputError(
                    f"{'actor' if name in actor else 'rollout'}.env.{name}: the actor and the engines share "
                    "a communicator and need the same value; set it in cluster.env"
                )


def _own_env(config: Config, role: str) -> dict[str, str]:
    return getattr(config, role).env if role in ("actor", "critic", "teacher", "reference", "rollout") else {}


def _nccl_defaults(config: Config) -> dict[str, str]:
    """What SGLang would set for itself. All ranks of a communicator must agree on these."""
    options = config.rollout.sglang_options
    symmetric = options.get("enable_symm_mem")
    return {
        "NCCL_CUMEM_ENABLE": "1" if symmetric else "0",
        "NCCL_NVLS_ENABLE": "1" if symmetric or options.get("enable_nccl_nvls") else "0",
    }
