"""Rendering of the HTML templates. A page is self-contained, contains no scripts, and escapes all text."""

import base64
import io
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ifsgen.evaluation import rounding

MISSING_VALUE = "–"


def _to_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _create_number_filter(format_number: Callable[..., str]) -> Callable[..., str]:
    """Wrap a formatter as a Jinja filter that accepts None, and a `unit` that converts a value to the data's units."""

    def format_optional_number(value: float | None, unit: float | None = None, **options: Any) -> str:
        if value is None:
            return MISSING_VALUE
        return format_number(value * (unit or 1), **options)

    return format_optional_number


def render_page(template_name: str, **variables: Any) -> str:
    """Render a template of this package. An undefined variable raises an error.

    The templates have these filters: `data_url` embeds an image, `number` rounds to three significant digits, and
    `upper_bound`, `lower_bound` and `contraction_constant` round in the direction that keeps a bound valid.
    """
    environment = Environment(loader=PackageLoader("ifsgen.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "data_url": _to_data_url,
        "number": _create_number_filter("{:.3g}".format),
        "upper_bound": _create_number_filter(rounding.format_upper_bound),
        "lower_bound": _create_number_filter(rounding.format_lower_bound),
        "contraction_constant": _create_number_filter(rounding.format_contraction_constant),
    }
    return environment.get_template(template_name).render(variables)
