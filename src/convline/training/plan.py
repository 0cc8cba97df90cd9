"""Resolving `auto` settings from the recipe and the data set, without importing torch."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from convline.data.splits import MAX_SMALL_DATASET_SIZE
from convline.images import Size
from convline.models.settings import (
    CustomSettings,
    FastnetSettings,
    ModelSettings,
    ModelSpec,
    PretrainedSettings,
)
from convline.training.settings import AugmentSettings, TrainSettings

Depths = Literal["auto", "last", "several"]
Tune = Literal["head", "tail", "all"]

LABEL_SMOOTHING = 0.1
MUON_TARGET = "convline.training.optimizers.Muon"
_SGD_LR_FACTOR = 10  # the default rates are those of Adam, which normalizes its steps
# Ridge regression takes cubic time in its rows. Further images are used by gradient steps.
MAX_PROBE_ROWS = 3000
_MIN_BACKBONE_SIDE = 128  # below this, a backbone's last feature maps have too few positions
_MAX_FASTNET_SIDE = 64
_MOBILENET = "mobilenetv3_large_100.ra_in1k"


class DatasetStatistics(NamedTuple):
    """The properties of a data set that a plan may depend on. It never depends on hardware."""

    train_count: int
    class_count: int
    size: Size
    is_tiny_and_grey: bool
    max_size: Size | None = None  # the largest size worth trying; None if `size` is fixed
    is_cross_validated: bool = False


class Schedule(NamedTuple):
    """The schedule of the gradient steps. With `epochs=0` only a linear probe is fitted."""

    epochs: int
    batch_size: int
    lr: float


class Recipe(NamedTuple):
    """The defaults and budgets that `train.recipe` selects."""

    backbone: str
    fine_tuning_epochs: float  # for 2,500 images
    fastnet_width: float
    scratch_epoch_factor: float
    size_pixel_budget: float  # over all training images, up to which larger sizes are tried
    flip_pixel_budget: float  # over all images and their flips, up to which flips are tried


RECIPES = {
    "fast": Recipe(_MOBILENET, 2, 0.75, 0.5, 100e6, 0),
    "balanced": Recipe(_MOBILENET, 3, 1, 1, 500e6, 200e6),
    "best": Recipe("convnext_tiny.fb_in22k", 2, 1.5, 2, 300e6, 200e6),
}


@dataclass(frozen=True)
class TrainingPlan:
    """The hyperparameters of one network, and the options that model selection may try."""

    model_spec: ModelSpec
    schedule: Schedule
    warmup_fraction: float  # of the steps
    label_smoothing: float
    augment: AugmentSettings | None  # None if the output of the frozen layers is cached
    family_reason: str = ""  # why model=auto chose this family
    # The remaining fields apply to a pretrained backbone.
    tune: Tune | None = None  # None when training from scratch
    view_count: int = 1  # cached views of each image: itself and its flips
    max_view_count: int = 1
    flip_pixel_budget: float = 0
    larger_sizes: tuple[Size, ...] = ()  # to try, in ascending order
    may_skip_fine_tuning: bool = False  # if the linear probe's loss is already low

    @property
    def name(self) -> str:
        match self.model_spec.model:
            case PretrainedSettings(name=name) | CustomSettings(module=name):
                return name
            case FastnetSettings():
                return "fastnet"
        return "model.layers"

    @property
    def depths(self) -> Depths | None:
        model = self.model_spec.model
        return model.depths if isinstance(model, PretrainedSettings) else None

    @property
    def backbone_arguments(self) -> dict[str, Any]:
        model = self.model_spec.model
        return model.arguments if isinstance(model, PretrainedSettings) else {}

    def count_affordable_views(self, size: Size, image_count: int) -> int:
        """Return how many views of each image at `size` fit into `flip_pixel_budget`."""
        pixel_count = image_count * math.prod(_compute_backbone_size(size))
        return int(min(self.max_view_count, max(1, self.flip_pixel_budget // pixel_count)))

    def with_input(self, size: Size, depths: Depths | None = None) -> Self:
        """Return this plan for a backbone with another input `size`, and optionally `depths`."""
        depths = depths or self.depths or "auto"
        model_spec = _create_backbone_spec(
            self.name, depths, self.backbone_arguments, self.model_spec.class_count, size
        )
        return replace(self, model_spec=model_spec)

    def without_fine_tuning(self) -> Self:
        """Return this plan reduced to its linear probe."""
        return replace(self, tune="head", schedule=self.schedule._replace(epochs=0))

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the values that MLflow records as `chosen.*`."""
        height, width = self.model_spec.size
        settings = {"model": self.name, "size": height if height == width else [height, width]}
        backbone_settings = {"tune": self.tune, "depths": self.depths, "views": self.view_count}
        return {**settings, **(backbone_settings if self.tune else {}), **self.schedule._asdict()}

    def __str__(self) -> str:
        method = {
            None: "from scratch",
            "head": "with a linear probe",
            "tail": "with a linear probe, then fine-tuning its last blocks",
            "all": "with a linear probe, then fine-tuning all its layers",
        }[self.tune]
        epochs, batch_size, lr = self.schedule
        schedule = f": epochs={epochs} batch_size={batch_size} lr={lr:g}" if epochs else ""
        return f"Training {self.name} {method}{schedule}"


def make_plans(
    model: ModelSettings, settings: TrainSettings, statistics: DatasetStatistics
) -> list[TrainingPlan]:
    """Return one plan, or two if only held-out images can show which family is better."""
    if not isinstance(model, PretrainedSettings):
        return [_plan_from_scratch(model, settings, statistics)]
    pretrained = _plan_pretrained(model, settings, statistics)
    choices = {model.family, model.name, model.depths, settings.tune}
    if model.weights or model.arguments or choices != {"auto"}:
        return [pretrained]
    if max(statistics.size) > _MAX_FASTNET_SIDE:
        reason = f"chose pretrained, for images of {max(statistics.size)} px"
        return [replace(pretrained, family_reason=reason)]
    fastnet_settings = FastnetSettings(family="fastnet", width="auto")
    fastnet = _plan_from_scratch(fastnet_settings, settings, statistics)
    if statistics.is_tiny_and_grey:
        return [replace(fastnet, family_reason="chose fastnet, for tiny grey images")]
    # A backbone is far better on small photos, and far worse on small signs or symbols.
    reason = "tries pretrained and fastnet, as either can be better on small colour images"
    return [replace(pretrained, family_reason=reason), fastnet]


def _plan_pretrained(
    model: PretrainedSettings, settings: TrainSettings, statistics: DatasetStatistics
) -> TrainingPlan:
    """Return the plan for a linear probe on a pretrained backbone, and any fine-tuning."""
    recipe = RECIPES[settings.recipe]
    train_count = statistics.train_count
    name = recipe.backbone if model.name == "auto" else model.name
    requires_steps = settings.requires_gradient_steps or bool(model.arguments)
    tune = _resolve_tune(settings, statistics, requires_steps)
    if tune == "head":
        # The probe has a closed form, so gradient steps only add further images or augmentation.
        # A recipe that may cache flips reserves rows for them.
        max_count = MAX_SMALL_DATASET_SIZE if recipe.flip_pixel_budget else MAX_PROBE_ROWS
        needs_steps = train_count > max_count or requires_steps
        epochs = _scale_epochs(6, 2500 / train_count, max_epochs=20) if needs_steps else 0
        schedule = Schedule(epochs, _choose_batch_size(train_count, 256), 0.01)
    else:
        # MobileNet's weights are large and followed by batch norm, so it needs a higher rate.
        lr = (2e-3 if name == _MOBILENET else 2e-4) / (2 if tune == "all" else 1)
        epochs = _scale_epochs(recipe.fine_tuning_epochs, 2500 / train_count, max_epochs=20)
        schedule = Schedule(epochs, _choose_batch_size(train_count, 32), lr)
    # Arguments such as drop_rate act in the frozen layers too, so those cannot be cached.
    is_augmented = tune == "all" or settings.is_augmented or bool(model.arguments)
    is_tune_automatic = settings.tune == "auto" and not requires_steps
    return TrainingPlan(
        _create_backbone_spec(
            name, model.depths, model.arguments, statistics.class_count, statistics.size
        ),
        _override_schedule(schedule, settings),
        warmup_fraction=0.15,
        label_smoothing=_resolve_label_smoothing(settings, LABEL_SMOOTHING),
        augment=settings.augment if is_augmented else None,
        tune=tune,
        max_view_count=1 if is_augmented else settings.augment.max_view_count,
        flip_pixel_budget=recipe.flip_pixel_budget,
        larger_sizes=_list_larger_sizes(statistics, recipe.size_pixel_budget),
        may_skip_fine_tuning=tune == "tail" and is_tune_automatic and train_count <= MAX_PROBE_ROWS,
    )


def _plan_from_scratch(
    model: ModelSettings, settings: TrainSettings, statistics: DatasetStatistics
) -> TrainingPlan:
    """Return the plan for a network with randomly initialized weights."""
    recipe = RECIPES[settings.recipe]
    size = inner_size = statistics.size
    if isinstance(model, FastnetSettings):
        if model.width == "auto":
            model = FastnetSettings(family="fastnet", width=recipe.fastnet_width)
        inner_size = _scale_size(size, min(max(size), _MAX_FASTNET_SIDE))
        base_epochs = 3.5 if statistics.is_tiny_and_grey else 5  # such images converge sooner
        max_batch_size = 256
    else:
        base_epochs, max_batch_size = 12, 64
    is_muon = get_optimizer_config(settings, model.family)["_target_"] == MUON_TARGET
    lr = 0.1 if is_muon else 0.003
    epochs = _scale_epochs(
        base_epochs * recipe.scratch_epoch_factor, 40_000 / statistics.train_count, max_epochs=100
    )
    schedule = Schedule(epochs, _choose_batch_size(statistics.train_count, max_batch_size), lr)
    return TrainingPlan(
        ModelSpec(
            model=model, class_count=statistics.class_count, size=size, inner_size=inner_size
        ),
        _override_schedule(schedule, settings),
        warmup_fraction=0 if is_muon else 0.1,
        label_smoothing=_resolve_label_smoothing(
            settings, 0.2 if model.family == "fastnet" else LABEL_SMOOTHING
        ),
        augment=settings.augment,
    )


def _override_schedule(default: Schedule, settings: TrainSettings) -> Schedule:
    """Return `default` with each value that `settings` provides explicitly."""
    lr = settings.get_explicit_value("lr")
    if lr is None:
        is_sgd = settings.get_argument("optimizer", "_target_") == "torch.optim.SGD"
        lr = default.lr * _SGD_LR_FACTOR if is_sgd else default.lr
    return Schedule(
        default.epochs if settings.epochs == "auto" else settings.epochs,
        default.batch_size if settings.batch_size == "auto" else settings.batch_size,
        lr,
    )


def _resolve_label_smoothing(settings: TrainSettings, default: float) -> float:
    value = settings.get_explicit_value("label_smoothing")
    return default if value is None else value


def get_optimizer_config(settings: TrainSettings, family: str) -> dict[str, Any]:
    """Return `train.optimizer`, with `auto` resolved for the model `family`."""
    if settings.optimizer != "auto":
        return settings.optimizer
    if family == "fastnet":
        return {"_target_": MUON_TARGET}
    # In mixed precision, Lightning cannot clip the gradients of a fused optimizer.
    return {"_target_": "torch.optim.AdamW", "fused": "gradient_clip_val" not in settings.trainer}


def _resolve_tune(
    settings: TrainSettings, statistics: DatasetStatistics, requires_steps: bool
) -> Tune:
    """Return `train.tune`, with `auto` resolved.

    Fine-tuning gains little on a few hundred images, and cross-validation multiplies its cost.
    """
    if settings.tune != "auto":
        return settings.tune
    is_small = statistics.is_cross_validated and statistics.train_count <= MAX_SMALL_DATASET_SIZE
    is_probe_sufficient = {"fast": True, "balanced": is_small, "best": False}[settings.recipe]
    return "head" if is_probe_sufficient and not requires_steps else "tail"


def _list_larger_sizes(statistics: DatasetStatistics, pixel_budget: float) -> tuple[Size, ...]:
    """Return sizes that each double the area, up to the originals' size and `pixel_budget`."""
    if statistics.max_size is None or max(statistics.size) < _MIN_BACKBONE_SIDE:
        return ()
    max_area = min(1.1 * math.prod(statistics.max_size), pixel_budget / statistics.train_count)
    sizes = (
        [32 * round(side * factor / 32) for side in statistics.size]
        for factor in (2**0.5, 2, 2**1.5, 4)
    )
    return tuple((height, width) for height, width in sizes if height * width <= max_area)


def _create_backbone_spec(
    name: str, depths: Depths, arguments: dict[str, Any], class_count: int, size: Size
) -> ModelSpec:
    return ModelSpec(
        model=PretrainedSettings(
            family="pretrained", name=name, weights=None, depths=depths, arguments=arguments
        ),
        class_count=class_count,
        size=size,
        inner_size=_compute_backbone_size(size),
    )


def _compute_backbone_size(size: Size) -> Size:
    """Return the size to which a backbone enlarges inputs of `size`."""
    height, width = _scale_size(size, max(*size, _MIN_BACKBONE_SIDE))
    return max(32, height), max(32, width)  # a backbone's total stride is 32


def _scale_size(size: Size, longer_side: int) -> Size:
    height, width = (max(4, round(side * longer_side / max(size))) for side in size)
    return height, width


def _scale_epochs(base_epochs: float, count_ratio: float, max_epochs: int) -> int:
    """Return the epochs for `count_ratio` times fewer images than `base_epochs` is meant for.

    With the fourth root, a larger data set gets fewer epochs but always more steps.
    """
    return max(2, min(max_epochs, round(base_epochs * count_ratio**0.25)))


def _choose_batch_size(image_count: int, max_batch_size: int) -> int:
    """Return a power of two from 16 up that gives at least 32 steps per epoch, if possible."""
    return min(max_batch_size, max(16, 1 << (image_count // 64).bit_length()))
