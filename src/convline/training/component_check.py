"""Building the user's components once on a toy problem, so that a wrong one fails early."""

from pathlib import Path

import numpy as np
from torch import nn

from convline.models.build import create_custom_module
from convline.models.settings import CustomSettings, ModelSettings, PretrainedSettings
from convline.tasks import create_task
from convline.training.augment import ImageTransforms
from convline.training.losses import create_loss
from convline.training.optimizers import create_optimizer, create_scheduler
from convline.training.plan import DatasetStatistics, TrainingPlan, make_plans
from convline.training.settings import TrainSettings

_IMAGE_SIZE = (224, 224)
_STEP_COUNT = 1000


def validate_components(
    model: ModelSettings,
    settings: TrainSettings,
    classes: list[str],
    is_multi_label: bool,
    code_directory: Path,
) -> None:
    """Raise `UsageError` for a component, Trainer argument or model argument that does not work.

    Transforms and callbacks are only created. The former may need the final image size, and the
    latter may have side effects.
    """
    statistics = DatasetStatistics(_STEP_COUNT, len(classes), _IMAGE_SIZE, is_tiny_and_grey=False)
    (plan,) = make_plans(model, settings, statistics)
    _validate_model_arguments(plan, code_directory)
    if not settings.has_components:
        return
    from convline.training.trainer import create_trainer

    body, head = nn.Conv2d(3, 4, 3), nn.Linear(4, len(classes))
    optimizer = create_optimizer(plan, settings, body, head, code_directory)
    create_scheduler(plan, settings, optimizer, _STEP_COUNT, code_directory)
    indices = np.arange(len(classes))
    targets = np.stack([indices % 2, 1 - indices % 2]) if is_multi_label else indices
    task = create_task(classes, is_multi_label)
    create_loss(settings, plan.label_smoothing, task, targets, code_directory)
    ImageTransforms(settings.transforms, code_directory)
    # The devices may be on other machines, which train.launcher reaches.
    one_cpu = settings.model_copy(update={"accelerator": "cpu", "devices": 1, "nodes": 1})
    create_trainer(
        one_cpu,
        plan.schedule,
        [],
        code_directory / "unused.ckpt",
        code_directory,
        has_val_images=True,
        validate_every_epoch=True,
    )


def _validate_model_arguments(plan: TrainingPlan, code_directory: Path) -> None:
    model = plan.model_spec.model
    if isinstance(model, CustomSettings):
        create_custom_module(model, code_directory, plan.model_spec.class_count)
    elif isinstance(model, PretrainedSettings) and model.arguments:
        from convline.models.pretrained import create_timm_model, get_pretrained_config

        get_pretrained_config(model.name)  # which explains an unknown name
        create_timm_model(model, weights_path=None)
