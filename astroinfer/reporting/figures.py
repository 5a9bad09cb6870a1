"""Plotting utilities. Figures are created without pyplot, so they need no display or global state."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from astroinfer.files import PathLike, make_directory, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_DPI, _PRINT_DPI = 130, 300
_MAX_VECTOR_MARKERS = 5000  # larger artists are rasterised in a PDF, which would otherwise be slow to open
_PNG_CACHE: WeakKeyDictionary[Figure, bytes] = WeakKeyDictionary()


def new_figure(width: float, height: float) -> Figure:
    """Create an empty figure with constrained layout.

    Parameters
    ----------
    width
        Width in inches.
    height
        Height in inches.

    Returns
    -------
    Figure
        A figure that pyplot does not manage.
    """
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """Escape text so that Matplotlib neither parses it as mathematics nor omits it from a legend.

    Parameters
    ----------
    text
        User-supplied text.

    Returns
    -------
    str
        The escaped text.
    """
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def render_png(figure: Figure) -> bytes:
    """Render a figure as PNG. The result is cached, so later changes to the figure are ignored.

    Parameters
    ----------
    figure
        A complete figure.
    """
    if figure not in _PNG_CACHE:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=_DPI)
        figure.set_layout_engine("none")
        _PNG_CACHE[figure] = buffer.getvalue()
    return _PNG_CACHE[figure]


def render_pdf(figure: Figure) -> bytes:
    """Render a figure as PDF with TrueType fonts, since journals reject Matplotlib's default Type 3 fonts.

    Parameters
    ----------
    figure
        A complete figure.
    """
    import matplotlib

    for axes in figure.axes:
        artist_sizes: list[tuple[Any, int]] = [(line, np.size(line.get_xdata())) for line in axes.lines]
        artist_sizes += [
            (collection, max(np.size(collection.get_offsets()) // 2, len(collection.get_paths())))
            for collection in axes.collections
        ]
        for artist in (artist for artist, size in artist_sizes if size > _MAX_VECTOR_MARKERS):
            artist.set_rasterized(True)
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format="pdf", dpi=_PRINT_DPI)
    return buffer.getvalue()


def save_figures(
    figures: Mapping[str, Figure],
    directory: PathLike,
    force: bool = False,
    extensions: Sequence[str] = ("png", "pdf"),
) -> list[Path]:
    """Save figures as ``directory/NAME.EXTENSION``.

    Parameters
    ----------
    figures
        Figures by name.
    directory
        Output directory, created if necessary.
    force
        Whether to overwrite existing files. Otherwise a numeric suffix is added.
    extensions
        Any of ``png`` and ``pdf``.

    Returns
    -------
    list[Path]
        The paths written.
    """
    directory, paths = make_directory(directory), []
    for name, figure in figures.items():
        stems = (name if n == 1 else f"{name}-{n}" for n in count(1))
        stem = next(
            s for s in stems if force or not any((directory / f"{s}.{e}").exists() for e in ("png", "pdf"))
        )
        for extension in extensions:
            paths.append(directory / f"{stem}.{extension}")
            with write_atomically(paths[-1], force) as temporary_path:
                temporary_path.write_bytes({"png": render_png, "pdf": render_pdf}[extension](figure))
    return paths
