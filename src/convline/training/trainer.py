"""The Lightning Trainer."""

import logging
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from convline.models.forward import select_device
from convline.training.callbacks import LatestValueLogger, ResumeCheckpoint
from convline.training.components import instantiate_config, report_errors, require_type
from convline.training.plan import Schedule
from convline.training.settings import TrainSettings

_MIN_BATCH_SIZE_PER_GPU = 16  # below this, batch norm synchronizes its statistics across GPUs


def create_trainer(
    settings: TrainSettings,
    schedule: Schedule,
    callbacks: list[Callback],
    checkpoint_path: Path,
    code_directory: Path,
    *,
    has_val_images: bool,
    validate_every_epoch: bool,
) -> Trainer:
    """Return a Trainer for the devices in `settings` that saves its state to `checkpoint_path`.

    The user's callbacks run before `callbacks`.
    """
    prints_summary = {"profiler", "enable_model_summary"} & settings.trainer.keys()
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.INFO if prints_summary else logging.ERROR)
    device = select_device(settings.accelerator)
    is_cuda = device.type == "cuda"
    is_distributed = settings.world_size > 1
    is_batch_small = schedule.batch_size < _MIN_BATCH_SIZE_PER_GPU * settings.world_size
    user_callbacks = [_create_callback(config, code_directory) for config in settings.callbacks]
    checkpoint = ResumeCheckpoint(checkpoint_path, saves_last_epoch=not user_callbacks)
    default_arguments = {
        "sync_batchnorm": is_distributed and is_cuda and is_batch_small,
        "deterministic": "warn" if is_cuda else None,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with report_errors("train.trainer or train.callbacks"):
        return Trainer(
            accelerator=device.type,
            devices=settings.devices,
            num_nodes=settings.nodes,
            strategy="ddp" if is_distributed else "auto",
            # Without a launcher, Lightning must not mistake a surrounding SLURM job for one.
            plugins=None if is_distributed and settings.launcher else [LightningEnvironment()],
            use_distributed_sampler=False,
            precision=_resolve_precision(settings, device),
            max_epochs=schedule.epochs,
            check_val_every_n_epoch=1 if validate_every_epoch else schedule.epochs,
            limit_val_batches=None if has_val_images else 0,
            num_sanity_val_steps=0,
            callbacks=[*user_callbacks, *callbacks, checkpoint],
            logger=LatestValueLogger() if user_callbacks else False,
            **default_arguments | instantiate_config(settings.trainer, code_directory),
        )


def is_checkpoint_usable(path: Path) -> bool:
    """Return whether `path` exists, needs no unsafe unpickling, and passes its CRC checks.

    `torch.load` skips those. A component's state may hold objects that it refuses to load.
    """
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        is_intact = archive.testzip() is None
        return is_intact and not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return False


def _create_callback(config: dict[str, Any], code_directory: Path) -> Callback:
    with report_errors("train.callbacks", config):
        callback = instantiate_config(config, code_directory)
        require_type(callback, Callback, "a pytorch_lightning.Callback")
    return callback


def _resolve_precision(settings: TrainSettings, device: torch.device) -> Any:
    """Return Lightning's name for `train.precision` on `device`."""
    if settings.precision == "auto" and device.type == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    return "bf16-mixed" if settings.precision == "bfloat16" else "32-true"
