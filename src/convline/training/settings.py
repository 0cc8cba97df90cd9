"""The `train` settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from convline.models.settings import Arguments, forbid_arguments
from convline.schema import Auto, PositiveCount, Settings

_Fraction = Annotated[float, Field(strict=True, ge=0, lt=1)]
_Degrees = Annotated[float, Field(strict=True, ge=0, le=180)]
_NonNegative = Annotated[float, Field(strict=True, ge=0)]

# The arguments of Lightning's Trainer that convline sets or would ignore, with what replaces them.
_RESERVED_TRAINER_ARGUMENTS = {
    **{name: f"train.{name}" for name in ("accelerator", "devices", "precision", "callbacks")},
    **dict.fromkeys(("max_epochs", "max_steps", "max_time", "fast_dev_run"), "train.epochs"),
    "num_nodes": "train.nodes",
    "strategy": "train.devices",
    "plugins": "train.launcher",
    "logger": "tracking.uri",
    **dict.fromkeys(("barebones", "enable_checkpointing", "model_registry", "overfit_batches")),
    **dict.fromkeys(("check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps")),
    **dict.fromkeys(("limit_val_batches", "limit_test_batches", "limit_predict_batches")),
    "use_distributed_sampler": None,
}
# For each setting, the components and arguments that mean the same.
_EQUIVALENT_ARGUMENTS = {
    "lr": (("optimizer", "lr"), ("scheduler", "max_lr")),
    "weight_decay": (("optimizer", "weight_decay"),),
    "label_smoothing": (("loss", "label_smoothing"),),
}


def _require_target(value: Any) -> Any:
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError(
            f"{value!r} has no _target_. A component has the form "
            "{_target_: module.Class, argument: value}"
        )
    return value


def _require_auto_or_target(value: Any) -> Any:
    return value if value == "auto" else _require_target(value)


_Component = Annotated[Arguments, BeforeValidator(_require_target)]
_AutoOrComponent = Annotated[Arguments | Auto, BeforeValidator(_require_auto_or_target)]


class AugmentSettings(Settings):
    """The `train.augment` settings. `mirror` is the horizontal flip, and `flip` the vertical."""

    shift: _Fraction | Auto
    mirror: bool | Auto
    flip: bool | Auto
    rotate: _Degrees
    zoom: _Fraction
    brightness: _Fraction
    hue: _Degrees
    erase: _Fraction

    @property
    def is_requested(self) -> bool:
        """Whether any augmentation is enabled explicitly, as opposed to by `auto`."""
        return any(value and value != "auto" for value in self.model_dump().values())

    @property
    def max_view_count(self) -> int:
        """The number of views of an image that may be cached: itself and its allowed flips."""
        if not self.mirror:
            return 1
        return 4 if self.flip else 2


class TrainSettings(Settings):
    """The `train` settings. `plan.make_plans` resolves each `auto` that affects the weights."""

    recipe: Literal["fast", "balanced", "best"]
    epochs: PositiveCount | Auto
    lr: Annotated[float, Field(strict=True, gt=0)] | Auto
    batch_size: Annotated[int, Field(strict=True, ge=2)] | Auto
    tune: Literal["auto", "head", "tail", "all"]
    patience: PositiveCount | None
    weight_decay: _NonNegative | Auto
    label_smoothing: _Fraction | Auto
    augment: AugmentSettings
    optimizer: _AutoOrComponent
    scheduler: _AutoOrComponent
    loss: _AutoOrComponent
    transforms: list[_Component]
    callbacks: list[_Component]
    trainer: Annotated[Arguments, forbid_arguments(_RESERVED_TRAINER_ARGUMENTS)]
    accelerator: Literal["auto", "cpu", "gpu"]
    precision: Literal["auto", "float32", "bfloat16"]
    devices: PositiveCount
    nodes: PositiveCount
    launcher: list[str]

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def has_components(self) -> bool:
        """Whether any component or Trainer argument is provided."""
        components = (self.optimizer, self.scheduler, self.loss)
        is_replaced = any(component != "auto" for component in components)
        return is_replaced or bool(self.transforms or self.callbacks or self.trainer)

    @property
    def is_augmented(self) -> bool:
        """Whether any augmentation or transform is provided explicitly."""
        return self.augment.is_requested or bool(self.transforms)

    @property
    def requires_gradient_steps(self) -> bool:
        """Whether a setting is provided that a closed-form linear probe would ignore."""
        values = {self.epochs, self.lr, self.batch_size, self.weight_decay, self.label_smoothing}
        is_provided = values != {"auto"} or bool(self.patience) or self.has_components
        return is_provided or self.is_augmented or self.world_size > 1

    def find_validation_monitor(self) -> str | None:
        """Return the key of a setting that steers training by a validation metric, if any."""
        if self.patience:
            return "train.patience"
        if self.get_argument("scheduler", "_target_", "").endswith("ReduceLROnPlateau"):
            return "train.scheduler"
        if any(str(callback.get("monitor")).startswith("val") for callback in self.callbacks):
            return "train.callbacks"
        return None

    def get_argument(self, component_name: str, argument_name: str, default: Any = None) -> Any:
        """Return an argument of the optimizer, scheduler or loss, or `default` if it is not set."""
        component = getattr(self, component_name)
        return default if component == "auto" else component.get(argument_name, default)

    def get_explicit_value(self, name: str) -> float | None:
        """Return `train.{name}` or an equivalent argument of a component, or None for `auto`."""
        return next(iter(self._collect_explicit_values(name).values()), None)

    def _collect_explicit_values(self, name: str) -> dict[str, float]:
        """Return the numbers in `train.{name}` and in its equivalent arguments, by their keys."""
        values = {f"train.{name}": getattr(self, name)}
        for component, argument in _EQUIVALENT_ARGUMENTS[name]:
            values[f"train.{component}.{argument}"] = self.get_argument(component, argument)
        return {key: value for key, value in values.items() if isinstance(value, int | float)}

    @model_validator(mode="after")
    def _validate_equivalent_arguments(self) -> Self:
        for name in _EQUIVALENT_ARGUMENTS:
            values = self._collect_explicit_values(name)
            if len(set(values.values())) > 1:
                assignments = " and ".join(f"{key}={value}" for key, value in values.items())
                raise ValueError(f"{assignments} set the same value. Keep one of them")
        return self
