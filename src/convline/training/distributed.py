"""The devices and processes that train. Lightning starts one node's, and a launcher several.

Every stage imports this module, so it imports torch only inside functions.
"""

import os
import shutil
import subprocess
from typing import TYPE_CHECKING, NamedTuple

from convline.console import log_info
from convline.errors import ConvlineError, UsageError
from convline.parallel import count_usable_cores
from convline.training.settings import TrainSettings

if TYPE_CHECKING:
    import torch

_LAUNCHED_VARIABLE = "CONVLINE_LAUNCHED"
_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"}


class Workers(NamedTuple):
    """The processes that share feature extraction, before Lightning starts further ones."""

    rank: int
    world_size: int
    devices: "list[torch.device]"  # those that this process uses


def run_launcher(settings: TrainSettings) -> bool:
    """Run the train stage through `train.launcher`. Return False if this process must train."""
    if _LAUNCHED_VARIABLE in os.environ:
        return False
    if not settings.launcher:
        # A rank inherited from a surrounding job or container does not describe this run.
        for name in _RANK_VARIABLES - ({"NODE_RANK"} if settings.nodes > 1 else set()):
            os.environ.pop(name, None)
        if settings.devices > 1:
            os.environ[_LAUNCHED_VARIABLE] = "1"  # for the processes that Lightning starts
        return False
    command = [*map(os.path.expandvars, settings.launcher), "-m", "convline", "stage", "train"]
    status = subprocess.run(command, env=os.environ | {_LAUNCHED_VARIABLE: "1"}).returncode
    if status:
        raise ConvlineError(f"train.launcher ({command[0]}) exited with status {status}.")
    return True


def is_rank_zero() -> bool:
    """Return whether this is the process that writes outputs and logs."""
    return all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES)


def log_rank_zero(message: str) -> None:
    if is_rank_zero():
        log_info(message)


def setup_workers(device: "torch.device", settings: TrainSettings) -> Workers:
    """Validate and log `device`, divide the cores among the processes, and return the workers."""
    import torch

    cores_per_process = max(1, count_usable_cores() // settings.devices)
    torch.set_num_threads(min(torch.get_num_threads(), cores_per_process))
    log_rank_zero(f"Device: {_validate_device(device, settings)}")
    if settings.launcher:
        rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
        return Workers(rank, settings.world_size, [device])
    gpus = [torch.device("cuda", index) for index in range(settings.devices)]
    devices = gpus if device.type == "cuda" else [device]
    return Workers(int(os.environ.get("NODE_RANK", 0)), settings.nodes, devices)


def _validate_device(device: "torch.device", settings: TrainSettings) -> str:
    """Return a description of `device`, or raise if it cannot train with `settings`."""
    import torch

    if device.type == "cpu":
        return "CPU" if settings.accelerator == "cpu" else f"CPU{_explain_unused_gpu()}"
    if device.type != "cuda":
        if settings.devices > 1:
            raise UsageError(f"train.devices is {settings.devices}, but Apple's GPU is one device.")
        return "Apple's GPU"
    gpu_count = torch.cuda.device_count()
    # A launcher may expose only one GPU to each process.
    if settings.devices > gpu_count and not settings.launcher:
        raise UsageError(
            f"train.devices is {settings.devices}, but PyTorch finds {gpu_count} GPUs."
        )
    name = torch.cuda.get_device_name(device)
    try:  # PyTorch also lists a GPU that is too old for its kernels
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise ConvlineError(
            f"PyTorch {torch.__version__} cannot run on the {name}. Install a build for an "
            "older CUDA from pytorch.org, or set train.accelerator=cpu."
        ) from error
    return name


def _explain_unused_gpu() -> str:
    """Return a suffix that says why this machine's GPU is unused, or "" if it has none."""
    import torch

    if torch.backends.mps.is_available():
        return ". Apple's GPU needs train.accelerator=gpu, as it may be nondeterministic."
    if not shutil.which("nvidia-smi"):
        return ""
    if torch.version.cuda is None:
        return ". There is an NVIDIA driver, but this PyTorch has no CUDA: see pytorch.org."
    return (
        ". There is an NVIDIA driver, but PyTorch finds no GPU. "
        f"It needs CUDA {torch.version.cuda}: see `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    )
