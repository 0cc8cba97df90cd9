"""Render the page that follows one image through a network."""

from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from convline.models.settings import format_shape
from convline.report.rendering import (
    apply_diverging_colormap,
    encode_image_uri,
    overlay_heatmap,
    render_template,
)
from convline.typing import FloatArray

if TYPE_CHECKING:  # this package does not import torch
    from convline.explain.explanation import Explanation

_MAX_MAPS_PER_LAYER = 12
_MAX_FILTERS = 36
_MAX_CLASSES = 10
_MAX_TERMS = 6
_VECTOR_ROW_LENGTH = 128
_MAX_VECTOR_LENGTH = 16 * _VECTOR_ROW_LENGTH
_MAX_IMAGE_SIDE = 448
_MAX_MAP_SIDE = 64


def render_explanation(explanation: "Explanation", image_name: str) -> str:
    """Return `explanation` as a self-contained HTML page."""
    image = Image.fromarray(explanation.pixels)
    class_names = explanation.task.classes
    ranking = np.argsort(-explanation.probabilities, kind="stable").tolist()
    return render_template(
        "explanation.html",
        image_name=image_name,
        size=(image.height, image.width),
        inner_size=explanation.inner_size,
        is_multi_label=explanation.task.is_multi_label,
        is_ood=explanation.is_ood,
        image_uri=encode_image_uri(image, _MAX_IMAGE_SIDE),
        channel_uris=[encode_image_uri(channel, _MAX_IMAGE_SIDE // 2) for channel in image.split()],
        filters=_build_filters_view(explanation.first_filters),
        layers=_build_layer_views(explanation),
        terms=_build_terms_view(explanation),
        class_count=len(class_names),
        classes=[
            {
                "name": class_names[index],
                "is_predicted": index in explanation.predicted_indices,
                "logit": explanation.logits[index],
                "calibrated_logit": explanation.calibrated_logits[index],
                "probability": explanation.probabilities[index],
            }
            for rank, index in enumerate(ranking)
            if rank < _MAX_CLASSES or index in explanation.predicted_indices
        ],
        heatmap_uris={
            class_names[index]: encode_image_uri(overlay_heatmap(image, heatmap), _MAX_IMAGE_SIDE)
            for index, heatmap in explanation.heatmaps.items()
        },
    )


def _build_filters_view(weights: FloatArray | None) -> dict[str, Any] | None:
    """Draw the non-zero filters of `weights` `[filter_count, 3, height, width]`. Grey is 0."""
    if weights is None:
        return None
    magnitudes = np.abs(weights).max(axis=(1, 2, 3))
    normalized = weights.transpose(0, 2, 3, 1) / magnitudes.clip(1e-30)[:, None, None, None]
    pixels = (127.5 * (1 + normalized)).astype(np.uint8)
    indices = np.flatnonzero(magnitudes > 1e-6 * magnitudes.max())[:_MAX_FILTERS].tolist()
    return {
        "count": len(weights),
        "kernel_size": weights.shape[2:],
        "uris": {index + 1: encode_image_uri(pixels[index]) for index in indices},
    }


def _build_layer_views(explanation: "Explanation") -> list[dict[str, Any]]:
    """Draw each layer's output, as feature maps by channel number or as a vector.

    A layer is collapsed if it changes nothing, or if it is a block that keeps the resolution,
    unless that block outputs the last feature maps.
    """
    views: list[dict[str, Any]] = []
    previous: FloatArray = np.empty(0)
    for name, (description, output) in explanation.layers.items():
        view: dict[str, Any] = {
            "name": name,
            "description": description.text,
            "shape": format_shape(output.shape),
            "channel_count": len(output),
            "map_size": output.shape[1:],
            "is_collapsed": np.array_equal(output, previous),
        }
        if output.ndim == 3:
            # Show the same channels until a layer mixes them, so that each can be followed.
            if description.mixes_channels or previous.ndim != 3 or len(output) != len(previous):
                channels = _select_varying_channels(output)
            view["map_uris"] = {
                index + 1: encode_image_uri(apply_diverging_colormap(output[index]), _MAX_MAP_SIDE)
                for index in channels
            }
            view["is_collapsed"] |= description.is_block and output.shape[1:] == previous.shape[1:]
        else:
            view["vector"] = _build_vector_view(output[:_MAX_VECTOR_LENGTH])
            if previous.ndim == 3:
                views[-1]["is_collapsed"] = False
        views.append(view)
        previous = output
    return views


def _select_varying_channels(feature_maps: FloatArray) -> list[int]:
    """Return the sorted indices of the channels with the highest spatial standard deviation.

    Constant channels are left out, unless all are constant.
    """
    std = feature_maps.std(axis=(1, 2))
    indices = np.argsort(-std, kind="stable")[:_MAX_MAPS_PER_LAYER]
    return np.sort(indices[std[indices] > 0] if std.any() else indices).tolist()


def _build_vector_view(vector: FloatArray) -> dict[str, Any]:
    """Draw `vector` with one pixel for each value, wrapped into rows."""
    row_length = min(len(vector), _VECTOR_ROW_LENGTH)
    grid = np.pad(vector, (0, -len(vector) % row_length)).reshape(-1, row_length)
    return {
        "uri": encode_image_uri(apply_diverging_colormap(grid)),
        "row_length": row_length,
        "length": len(vector),
    }


def _build_terms_view(explanation: "Explanation") -> dict[str, Any] | None:
    """Split the first explained logit into its largest terms, a remainder and the bias."""
    if explanation.logit_terms is None:
        return None
    class_index = next(iter(explanation.heatmaps))
    features, weights = explanation.logit_terms
    products = features * weights
    indices = np.argsort(-np.abs(products), kind="stable")[:_MAX_TERMS].tolist()
    return {
        "class_name": explanation.task.classes[class_index],
        "count": len(products),
        "largest": [(i + 1, features[i], weights[i], products[i]) for i in indices],
        "remainder": products.sum() - products[indices].sum(),
        "bias": explanation.logits[class_index] - products.sum(),
        "logit": explanation.logits[class_index],
    }
