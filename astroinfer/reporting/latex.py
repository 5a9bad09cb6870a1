"""LaTeX table of a run's results, which requires no LaTeX package."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from astroinfer.model.names import split_name
from astroinfer.reporting.object_rows import get_first_rows, is_pooled_catalogue
from astroinfer.runs.run import Run
from astroinfer.runs.summary import abbreviate_prior, format_estimate

MAX_OBJECTS = 40
_ESCAPES = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "−": "$-$",
    "±": r"$\pm$",
    "∝": r"$\propto$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
)
_ESCAPES |= {
    chr(ord("α") + i): "o" if name == "o" else f"$\\{name}$"
    for i, name in enumerate(f"{_GREEK} upsilon phi chi psi omega".split())
}
_UNITS = {
    "Msun": r"$M_\odot$",
    "Rsun": r"$R_\odot$",
    "earthMass": r"$M_\oplus$",
    "m/s": r"m\,s$^{-1}$",
    "m/s/d": r"m\,s$^{-1}$\,d$^{-1}$",
    "m/s/d^2": r"m\,s$^{-1}$\,d$^{-2}$",
}


def escape_latex(text: str) -> str:
    """Escape text so that LaTeX typesets it literally.

    Parameters
    ----------
    text
        Plain text.
    """
    substituted = "".join(_ESCAPES.get(c, c if c.isprintable() else " ") for c in text)
    # Two hyphens would make a dash, and a row's first [ or * would belong to the \\ before it.
    return "{}" * substituted.lstrip().startswith(("[", "*")) + re.sub("-(?=-)", "-{}", substituted)


def format_value(row: Mapping[str, Any]) -> str:
    """Format a median and its errors as LaTeX mathematics, rounded to the precision of the errors.

    Parameters
    ----------
    row
        The statistics ``q16``, ``median`` and ``q84``.
    """
    magnitude = max(abs(row[key] or 0) for key in ("q16", "median", "q84"))
    if not math.isfinite(row["median"]):
        return "--"
    exponent = math.floor(math.log10(magnitude)) if magnitude and not 1e-3 <= magnitude < 1e8 else 0
    scaled = {key: row[key] and row[key] / 10.0**exponent for key in ("q16", "median", "q84")}
    median, upper, lower = format_estimate(scaled)
    body = (
        median
        if not upper
        else rf"{median} \pm {upper[1:]}"
        if upper[1:] == lower[1:]
        else f"{median}^{{{upper}}}_{{{lower}}}"
    )
    if exponent:
        body = (f"({body})" if r"\pm" in body else body) + rf" \times 10^{{{exponent}}}"
    return f"${body}$"


def format_latex_table(run: Run) -> str:
    """Format the parameters with units and priors or, for a catalogue, its first objects.

    Parameters
    ----------
    run
        The fitted run.

    Returns
    -------
    str
        A LaTeX ``table`` environment.
    """
    parameters = run.summary().shown
    caption = "Point estimates" if run.point and parameters else r"Medians and 68\% intervals"
    caption += f" of the {escape_latex(run.model)} model."
    if modes := run.details.get("modes"):
        weight_text = escape_latex(f"{modes[0]['weight']:.1%}")
        caption += f" This is the most probable of {len(modes)} modes, with {weight_text} of the probability."
    if not is_pooled_catalogue(run):
        header = ["Parameter", "Value", "Unit", "Prior"]
        rows = [
            [
                _format_label(name, run.quantities[name].label),
                format_value(row),
                _format_unit(row["unit"]),
                _format_prior(row["prior"]),
            ]
            for name, row in parameters.items()
        ]
    else:
        header, rows = _format_object_rows(run)
        if len(rows) < len(run.data):
            caption += f" These are the first {len(rows)} objects."
    if not run.converged:
        caption = r"\textbf{NOT CONVERGED: do not use these numbers.} " + caption

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    is_wide = is_pooled_catalogue(run)
    # Wrap long prior descriptions, which would overflow the page.
    last_column = r"p{0.5\columnwidth}" if not is_wide and any(len(row[-1]) > 45 for row in rows) else "l"
    lines = [
        rf"\begin{{table{'*' * is_wide}}}",
        r"\centering",
        rf"\caption{{{caption}}}",
        r"\renewcommand{\arraystretch}{1.4}" + r"\scriptsize\setlength{\tabcolsep}{2pt}" * is_wide,
        rf"\begin{{tabular}}{{{'l' * (len(header) - 1)}{last_column}}}",
        *(r"\hline", format_row(header), r"\hline", *map(format_row, rows), r"\hline"),
        r"\end{tabular}",
        rf"\end{{table{'*' * is_wide}}}",
    ]
    return "\n".join(lines)


def _format_object_rows(run: Run) -> tuple[list[str], list[list[str]]]:
    assert run.objects
    names, units = run.objects.quantities, run.objects.units
    header = [
        escape_latex(name) + (f" ({_format_unit(units[name])})" if units.get(name) else "") for name in names
    ]
    rows = [
        [escape_latex(label), *map(format_value, statistics), escape_latex(flag)]
        for label, statistics, flag in get_first_rows(run.objects, MAX_OBJECTS)
    ]
    return ["Object", *header, "Flag"], rows


def _format_label(name: str, label: str) -> str:
    """Convert a plot label to LaTeX, or escape `name` if the label's mathematics may contain user text."""
    index = split_name(name)[1]
    if not label or not (index is None or index.isdecimal() or "$" not in label.replace(r"\$", "")):
        return escape_latex(name)
    segments = re.split(r"(?<!\\)\$", label)
    return "".join(
        f"${segment}$" if i % 2 else escape_latex(segment.replace(r"\$", "$"))
        for i, segment in enumerate(segments)
    )


def _format_unit(unit: str) -> str:
    return _UNITS.get(unit) or escape_latex(unit)


def _format_prior(prior: str | float | None) -> str:
    if not isinstance(prior, str):
        return "derived" if prior is None else "fixed"
    return re.sub(r"(?<=[( =])-(?=\d)", "$-$", escape_latex(abbreviate_prior(prior)))
