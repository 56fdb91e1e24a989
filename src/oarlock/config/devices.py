"""Which device, backend and thread count a rank gets. Pure, so that it is tested without a GPU."""

from oarlock.config.runtime import Runtime
from oarlock.errors import ConfigError

BACKEND_OF_DEVICE = {"cpu": "gloo", "mps": "gloo", "cuda": "nccl", "xpu": "xccl"}
DEVICE_OF_BACKEND = {"gloo": "cpu", "nccl": "cuda", "xccl": "xpu"}


def choose_backend(argument: str | None, configured: str) -> str | None:
    """The backend that the user asked for, if any."""
    asked = "auto" if argument is None else str(argument).lower()
    if asked not in ("auto", *DEVICE_OF_BACKEND):
        raise ConfigError(
            f"backend={argument!r} is not valid; give one of auto, {', '.join(DEVICE_OF_BACKEND)}"
        )
    chosen = {asked, configured} - {"auto"}
    if len(chosen) > 1:
        raise ConfigError(
            f'backend={argument!r} contradicts parallel.data.backend = "{configured}"; leave one of them out'
        )
    return chosen.pop() if chosen else None


def choose_device_type(asked: str | None, backend: str | None, accelerator: str | None, ranks: int) -> str:
    """`accelerator` is the kind of device that this machine has, if any."""
    if asked is None:
        if backend:
            return DEVICE_OF_BACKEND[backend]
        # No collective takes MPS tensors, so several ranks on a Mac share the CPU.
        usable = accelerator in BACKEND_OF_DEVICE and not (accelerator == "mps" and ranks > 1)
        return accelerator if accelerator and usable else "cpu"
    if asked not in BACKEND_OF_DEVICE:
        raise ConfigError(f"device={asked!r} is not supported; give one of {', '.join(BACKEND_OF_DEVICE)}")
    if backend not in (None, "gloo", BACKEND_OF_DEVICE[asked]):
        raise ConfigError(
            f"the backend {backend} cannot drive device={asked!r}; use {BACKEND_OF_DEVICE[asked]}, "
            "or leave the backend out"
        )
    return asked


def choose_device_index(kind: str, asked: int | None, runtime: Runtime, count: int) -> int:
    """The accelerator of this rank, among the `count` that it can see."""
    has = f"this process sees {count} {kind} device{'s' * (count != 1)}"
    if asked is not None:
        if asked >= count:
            raise ConfigError(f"device index {asked} is out of range: {has}; choose a lower index")
        return asked
    if count == 1 and runtime.scheduler == "slurm":
        return 0  # `srun --gpus-per-task=1` shows each task only its own.
    local_size = runtime.local_world_size or 0
    if local_size > count or runtime.local_rank >= count:
        needs = (
            f"{local_size} local rank{'s each need' if local_size > 1 else ' needs'} a device"
            if local_size > count
            else f"local rank {runtime.local_rank} needs device index {runtime.local_rank}"
        )
        raise ConfigError(
            f'{needs}, but {has}; start fewer ranks on this host, or use the CPU with device="cpu" '
            'or parallel.data.backend = "gloo"'
        )
    return runtime.local_rank


def threads_per_rank(runtime: Runtime, usable: int, physical: int) -> int:
    """Divides a host's cores. `usable` counts the processors that this process may run on."""
    ranks = runtime.local_world_size or runtime.world_size
    if runtime.scheduler:
        # Schedulers pin each task to its own share.
        return max(1, min(usable, physical // ranks))
    return max(1, min(usable, physical) // ranks)
