"""Render templates with autoescaping, and encode images and charts as data URIs."""

import base64
import io
import logging
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from convline.console import pluralize
from convline.images import Pixels
from convline.typing import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "#8a96a8"

_MAX_LOSSLESS_AREA = 64 * 64
_MIN_OVERLAY_SIDE = 112
_HEATMAP_COLOURS = np.array(
    [[40, 0, 160], [130, 0, 200], [240, 20, 90], [255, 140, 0], [255, 255, 0]]
)
_CHART_STYLE: dict[Any, Any] = {
    "svg.hashsalt": "convline",  # makes the SVG reproducible
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#edf0f4",
    "legend.frameon": False,
}


def _format_commands(message: str) -> Markup:
    """Escape a terminal message, and turn its backticked commands into `<code>` elements."""
    return Markup(re.sub(r"`(convline \w+)`", r"<code>\1</code>", str(escape(message))))


_ENVIRONMENT = Environment(
    loader=PackageLoader("convline.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "percent": "{:.1%}".format,
    "number": "{:,}".format,
    "pluralize": pluralize,
    "format_commands": _format_commands,
}


def render_template(template_name: str, /, **variables: Any) -> str:
    return _ENVIRONMENT.get_template(template_name).render(variables)


def encode_image_uri(source: Pixels | Image.Image, max_side: int = 192) -> str:
    """Return `source`, shrunk to at most `max_side`, as a data URI: PNG if small, else JPEG."""
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else source.copy()
    image.thumbnail((max_side, max_side))
    image_format = "png" if image.width * image.height <= _MAX_LOSSLESS_AREA else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=82)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_chart_uri(x_label: str, y_label: str, draw: "Callable[[Axes], None]") -> str:
    """Return the chart that `draw` plots as an SVG data URI.

    Charts must not contain the user's text, for which only the browser has the fonts.
    """
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs its font cache on import
    import matplotlib.figure  # slow to import, and `convline explain` draws no chart

    buffer = io.BytesIO()
    with matplotlib.rc_context(_CHART_STYLE):
        figure = matplotlib.figure.Figure(figsize=(4.6, 3))
        figure.subplots_adjust(left=0.16, bottom=0.15, right=0.97, top=0.96)
        draw(figure.add_subplot(xlabel=x_label, ylabel=y_label))
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def overlay_heatmap(image: Image.Image, heatmap: FloatArray) -> Image.Image:
    """Return `image` in greyscale under `heatmap` in [0, 1], coloured from purple to yellow.

    Greyscale ensures that the image's colours are never mistaken for the heatmap's.
    """
    zoom = math.ceil(_MIN_OVERLAY_SIDE / max(image.size))
    size = (image.width * zoom, image.height * zoom)
    grey = np.asarray(image.convert("L").resize(size, Image.Resampling.NEAREST), np.float32)
    intensity = np.asarray(
        Image.fromarray(heatmap.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
    )
    stops = np.linspace(0, 1, len(_HEATMAP_COLOURS))
    channels = [np.interp(intensity, stops, channel) for channel in _HEATMAP_COLOURS.T]
    opacity = np.interp(intensity, [0.05, 0.4], [0, 0.7])[..., None]
    blended = (1 - opacity) * grey[..., None] + opacity * np.stack(channels, axis=-1)
    return Image.fromarray(blended.astype(np.uint8))


def apply_diverging_colormap(values: FloatArray) -> Pixels:
    """Return RGB pixels for `values` `[height, width]`: blue below 0, white at 0, orange above."""
    normalized = (values / (float(np.abs(values).max()) or 1))[..., None]
    colour = np.where(normalized > 0, [200, 70, 0], [20, 90, 190])
    return (255 + np.abs(normalized) * (colour - 255)).astype(np.uint8)
