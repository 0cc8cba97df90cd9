"""Download and build pretrained timm backbones, with a new linear head."""

import difflib
import logging
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from safetensors import SafetensorError
from timm.layers import PatchEmbed
from torch import Tensor, nn

from convline.console import log_info
from convline.errors import ConvlineError, UsageError, describe_root_cause, format_names
from convline.models.classifier import (
    BackboneBody,
    Branch,
    ChannelStatistics,
    Classifier,
    LinearHead,
    Preprocessing,
    make_blank_batch,
)
from convline.models.settings import ModelSpec, PretrainedSettings

_WEIGHTS_FILENAME = "model.safetensors"  # the hub's other formats are pickles, which can run code
_MAX_STAGE_COUNT = 4


class Backbone(BackboneBody):
    """Map images `[batch, 3, height, width]` to features `[batch, feature_count]`.

    The features are the timm model's pooled output, followed by the `ChannelStatistics` of its
    last `stage_count` stages.
    """

    model: Any

    def __init__(self, model: Any, stage_count: int) -> None:
        super().__init__()
        self.model = model
        self.last_branch = Branch() if stage_count else nn.Identity()
        self.statistics = nn.ModuleList(ChannelStatistics() for _ in range(stage_count))

    def forward(self, images: Tensor) -> Tensor:
        if not self.statistics:
            return self.model(images)
        last_maps, stage_maps = self.model.forward_intermediates(
            images, indices=len(self.statistics)
        )
        pooled = self.model.forward_head(self.last_branch(last_maps))
        statistics = (pool(maps) for pool, maps in zip(self.statistics, stage_maps, strict=True))
        return torch.cat([pooled, *statistics], dim=1)


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`: its hub repository, licence and normalization."""
    name = name.removeprefix("timm/")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        matches = difflib.get_close_matches(name, timm.list_pretrained(), cutoff=0.4)
        hint = f" Did you mean {format_names(matches)}?" if matches else ""
        raise UsageError(f"model.name: timm has no model called '{name}'.{hint}")
    return config


def download_weights(name: str) -> Path:
    """Return the path of the weights of `name`. The hub is contacted only on a cache miss."""
    repository = get_pretrained_config(name).hf_hub_id
    cached = repository and huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILENAME)
    if cached and isinstance(cached, str):
        return Path(cached)
    log_info(f"Downloading {name} from Hugging Face.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(
            huggingface_hub.hf_hub_download(repository or f"timm/{name}", _WEIGHTS_FILENAME)
        )
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        raise ConvlineError(
            f"The pretrained weights of {name} could not be downloaded from "
            f"{huggingface_hub.constants.ENDPOINT} ({describe_root_cause(error)}). To train "
            f"without this download, set model.weights to a copy of its {_WEIGHTS_FILENAME}, or "
            "use model=fastnet. HF_ENDPOINT selects a mirror."
        ) from error


def create_timm_model(settings: PretrainedSettings, weights_path: Path | None) -> Any:
    """Return the timm model without its classifier, in evaluation mode."""
    name = settings.name
    overlay = {"file": str(weights_path), "custom_load": False} if weights_path else None
    try:
        return timm.create_model(
            name.removeprefix("timm/"),
            pretrained=weights_path is not None,
            pretrained_cfg_overlay=overlay,
            num_classes=0,
            **settings.arguments,
        ).eval()
    except Exception as error:  # timm rejects arguments with errors of many types
        if weights_path and isinstance(error, RuntimeError | SafetensorError):
            suffix = " with these model.arguments" if settings.arguments else ""
            raise ConvlineError(
                f"{weights_path} does not hold weights for {name}{suffix}."
            ) from error
        if not settings.arguments:
            raise
        raise UsageError(
            f"model.arguments: {name} rejects {settings.arguments}. {describe_root_cause(error)}."
        ) from error


def build_pretrained(
    settings: PretrainedSettings, model_spec: ModelSpec, weights_path: Path | None
) -> Classifier:
    """Return a timm backbone with an untrained `LinearHead`.

    Without `weights_path` the backbone is initialized randomly, for the caller to load trained
    weights into. `depths=auto` is treated as `several` if the backbone exposes its stages.
    """
    name = settings.name
    config = get_pretrained_config(name)
    timm_model = create_timm_model(settings, weights_path)
    preprocessing = Preprocessing(model_spec, config.mean, config.std)
    images = preprocessing(make_blank_batch(model_spec.size, batch_size=1))
    last_layer_width = _measure_last_layer_width(timm_model, name, images)

    stage_count = 0
    if settings.depths != "last" and hasattr(timm_model, "forward_intermediates"):
        stage_count = min(_MAX_STAGE_COUNT, len(timm_model.feature_info))
    if settings.depths == "several" and not stage_count:
        raise UsageError(
            f"model.depths is several, but {name} does not expose its intermediate feature maps. "
            "Set model.depths to auto."
        )
    body = Backbone(timm_model, stage_count)
    with torch.no_grad():
        feature_count = body(images).shape[1] if stage_count else last_layer_width
    head = LinearHead(feature_count, last_layer_width, model_spec.class_count)
    return Classifier(preprocessing, body, head)


@torch.no_grad()
def _measure_last_layer_width(timm_model: Any, name: str, images: Tensor) -> int:
    """Return the number of pooled features. Raise `UsageError` unless a CNN can take `images`."""
    not_cnn_error = UsageError(
        f"model.name: {name} is not a CNN with feature maps of [channels, height, width], which "
        "convline's activation maps, image sizes and export rely on. Try a convnext."
    )
    if any(isinstance(module, PatchEmbed) for module in timm_model.modules()):
        raise not_cnn_error
    try:
        feature_maps = timm_model.forward_features(images)
        width = timm_model.forward_head(feature_maps).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise UsageError(
            f"{name} cannot take images of {images.shape[3]}x{images.shape[2]} pixels. "
            f"Set data.size to its native size, {get_pretrained_config(name).input_size[-1]}."
        ) from error
    if feature_maps.ndim != 4 or feature_maps.shape[1] != timm_model.num_features:
        raise not_cnn_error
    return width
