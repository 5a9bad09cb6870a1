"""Panels that overlay each posterior on its prior, as SVG because Matplotlib is slow with many axes."""

import math
from typing import Any

import numpy as np
from markupsafe import Markup

from astroinfer.errors import InputError
from astroinfer.model.names import split_name
from astroinfer.model.priors import Prior, parse_prior
from astroinfer.reporting.object_rows import is_pooled_catalogue
from astroinfer.reporting.rendering import render_fragment
from astroinfer.runs.run import Run
from astroinfer.runs.summary import format_decimals

MAX_PANELS = 60
_BINS, _WIDTH, _HEIGHT = 30, 240, 80


def render_prior_panels(run: Run) -> Markup:
    """Render a panel for each sampled parameter, in the dominant mode.

    Parameters
    ----------
    run
        The fitted run.
    """
    if run.point:
        raise InputError("A point estimate has no posterior to show.")
    folded, draws = run.details.get("folded", ()), run.mode_draws()
    prior_descriptions = {} if is_pooled_catalogue(run) else run.details.get("priors", {})
    sampled = [
        name for name, quantity in run.quantities.items() if quantity.is_free or name in prior_descriptions
    ]
    names = [name for name in sampled if split_name(name)[0] not in folded and np.ptp(draws[name]) > 0]
    if not names:
        raise InputError("The run has no free parameter that all its data share.")
    legend = "Filled: the posterior. Dashed: the prior, on the same scale, so a wide one lies flat."
    if run.stats["mode"].any():
        legend += " Only the most probable mode is shown."
    if len(names) > MAX_PANELS:
        legend += f" These are the first {MAX_PANELS} of {len(names):,} parameters."
    panels = [_build_panel(run, name, draws[name]) for name in names[:MAX_PANELS]]
    return render_fragment("prior_panels", legend, panels, _WIDTH, _HEIGHT)


def compute_bin_probabilities(prior: Prior, edges: np.ndarray, circular: bool) -> np.ndarray:
    """Compute the prior probability of each bin.

    Parameters
    ----------
    prior
        The prior distribution.
    edges
        Bin edges in the parameter's unit, shape (bins + 1,).
    circular
        Whether to sum over shifts by 2π.

    Returns
    -------
    numpy.ndarray
        Shape (bins,).
    """
    if not circular:
        return np.diff(prior.cdf(edges))
    nearest_period = np.round((prior.spread[0] - edges.mean()) / (2 * np.pi))
    return np.diff(prior.cdf(edges + 2 * np.pi * (nearest_period + np.arange(-3, 4))[:, None])).sum(axis=0)


def _parse_named_prior(text: str | float | None) -> Prior | None:
    """Return the prior that `text` states; None if it only describes one, as for a hierarchical site."""
    try:
        prior = parse_prior(text)
        return prior.within(-math.inf, math.inf) if isinstance(prior, Prior) else None
    except InputError:
        return None


def _build_panel(run: Run, name: str, draws: np.ndarray) -> dict[str, Any]:
    quantity = run.quantities[name]
    low, q16, q84, high = np.quantile(draws, [0.002, 0.158655, 0.841345, 0.998])
    edges = np.linspace(*((low, high) if high > low else (draws.min(), draws.max())), _BINS + 1)
    x = np.linspace(0, _WIDTH, _BINS + 1)
    curves = {"posterior": (x.repeat(2), np.pad((np.histogram(draws, edges)[0] / len(draws)).repeat(2), 1))}
    if prior := _parse_named_prior(quantity.prior):
        curves["prior"] = (x[1:] + x[:-1]) / 2, compute_bin_probabilities(prior, edges, quantity.circular)
        ratio = 2 * prior.spread[1] / (q84 - q16) if q84 > q16 else math.inf
        width_text = f"{float(f'{ratio:.2g}'):,.10g}× narrower" if ratio >= 1.15 else "no narrower"
        caption = f"{width_text} than the prior"
    else:
        caption = f"The prior is not drawn. It is: {quantity.prior or run.details['priors'][name]}"
    y_max, paths = 1.05 * max(probabilities.max() for _, probabilities in curves.values()), {}
    for kind, (xs, probabilities) in curves.items():
        points = zip(xs, (_HEIGHT - 1) * (1 - probabilities / y_max), strict=True)
        paths[kind] = " ".join(f"{a:.1f},{b:.1f}" for a, b in points)
    decimals = 1 - math.floor(math.log10(edges[-1] - edges[0]))
    limits = [format_decimals(limit, decimals) for limit in edges[[0, -1]]]
    return {"name": name, "unit": quantity.unit, "curves": paths, "limits": limits, "caption": caption}
