"""Rendering the Jinja templates in ``templates``. Every value is escaped, unless it is `Markup`."""

import base64
from functools import cache
from typing import Any

from markupsafe import Markup


def render_fragment(macro: str, /, *args: Any, **kwargs: Any) -> Markup:
    """Render the named `macro` of ``fragments.html`` with the other arguments."""
    return getattr(_get_environment().get_template("fragments.html").module, macro)(*args, **kwargs)


def render_page(**context: Any) -> str:
    """Render ``page.html``, which takes a `title`, its `verdicts`, and its `sections` by name."""
    return _get_environment().get_template("page.html").render(context)


def encode_data_url(content: bytes, media_type: str) -> str:
    """Return a URL that holds its own `content`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@cache
def _get_environment() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("astroinfer.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
