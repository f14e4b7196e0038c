"""Render a template as one self-contained page. Every value is escaped."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenband.reporting.style import get_colour


def render_template(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("evenband.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"inline": _encode_data_url, "colour": get_colour}
    return environment.get_template(template).render(**values)


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
