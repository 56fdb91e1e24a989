"""Puts a rank on its device. The choices themselves are made in `oarlock.config.devices`."""

import os

import torch
import torch.distributed as dist

from oarlock.config import Runtime
from oarlock.config.devices import (
    BACKEND_OF_DEVICE,
    choose_backend,
    choose_device_index,
    choose_device_type,
    threads_per_rank,
)
from oarlock.errors import ConfigError
from oarlock.system.cpu import physical_cores, usable_cores

DeviceLike = torch.device | str | int | None


def choose_device(runtime: Runtime, device: DeviceLike, backend: str | None) -> tuple[torch.device, str]:
    """This rank's device and backend."""
    backend = choose_backend(backend, runtime.config.data.backend)
    try:
        asked = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device={device!r} is not valid; give one such as "cpu" or "cuda:0"') from error
    # Looking for an accelerator wakes its driver, which a job on the CPU can do without.
    accelerator = None if asked or backend else torch.accelerator.current_accelerator(check_available=True)
    kind = choose_device_type(
        asked.type if asked else None, backend, accelerator.type if accelerator else None, runtime.world_size
    )
    backend = backend or BACKEND_OF_DEVICE[kind]
    if not dist.is_backend_available(backend):
        raise ConfigError(
            f"this build of PyTorch ({torch.__version__}) has no {backend} for {kind} devices; "
            "install one that has, or leave the backend and the device out"
        )
    if kind == "cpu":
        return torch.device("cpu"), backend
    count = torch.get_device_module(kind).device_count()
    index = choose_device_index(kind, asked.index if asked else None, runtime, count)
    return torch.device(kind, index), backend


def occupy(device: torch.device, runtime: Runtime) -> None:
    if device.type == "cpu":
        _share_cores(runtime)
    elif device.type != "mps":
        torch.get_device_module(device).set_device(device)


def _share_cores(runtime: Runtime) -> None:
    usable, physical = usable_cores(), physical_cores()
    if os.environ.get("OARLOCK_DEFAULT_THREADS") and os.environ.get("OMP_NUM_THREADS") == "1":
        defaults = {1}  # The launcher's choice, not the user's.
    elif "OMP_NUM_THREADS" in os.environ or runtime.world_size == 1:
        return
    else:
        defaults = {usable, physical, os.cpu_count() or 1}
    # Any other count comes from the script's own call of set_num_threads.
    if "MKL_NUM_THREADS" not in os.environ and torch.get_num_threads() in defaults:
        share = threads_per_rank(runtime, usable, physical)
        if share != torch.get_num_threads():
            torch.set_num_threads(share)
