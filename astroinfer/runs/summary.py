"""A run's results as numbers and as text."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from astroinfer.runs.model_check import NOT_RECORDED, ModelCheck

_MAX_DISPLAYED_MODES = 10
QUANTILES = {"q2.5": 0.025, "q16": 0.158655, "median": 0.5, "q84": 0.841345, "q97.5": 0.975}


def statistics(draws: np.ndarray) -> dict[str, Any]:
    """Compute the summary statistics of one parameter.

    Parameters
    ----------
    draws
        Equally weighted draws, shape (draws,).

    Returns
    -------
    dict
        ``mean``, ``sd``, and the quantiles named in `QUANTILES`.
    """
    quantiles = np.quantile(draws, list(QUANTILES.values())).tolist()
    return {
        "mean": float(draws.mean()),
        "sd": float(draws.std()),
        **dict(zip(QUANTILES, quantiles, strict=True)),
    }


def format_estimate(row: Mapping[str, Any]) -> tuple[str, str, str]:
    """Format the median and the upper and lower errors of a row from `statistics`.

    All three are rounded to two significant figures of the smaller error. The errors are empty if either is
    missing or zero.
    """
    if row["q84"] is None:
        return f"{row['median']:.8g}", "", ""
    upper_error, lower_error = row["q84"] - row["median"], row["median"] - row["q16"]
    if not min(upper_error, lower_error) > 0:
        return f"{row['median']:.12g}", "", ""
    decimals = 1 - math.floor(math.log10(float(f"{min(upper_error, lower_error):.2g}")))
    return (
        format_decimals(row["median"], decimals),
        f"+{format_decimals(upper_error, decimals)}",
        f"-{format_decimals(lower_error, decimals)}",
    )


def format_decimals(value: float, decimals: int) -> str:
    """Format `value` with `decimals` decimal places; −1 rounds it to tens."""
    return f"{round(value, decimals):z.{max(decimals, 0)}f}"


def abbreviate_prior(prior: str) -> str:
    """Abbreviate a prior for display: π and 2π by name, long numbers to 12 figures. It is not parseable."""
    for name, value in (("2π", 2 * math.pi), ("π", math.pi)):
        prior = re.sub(rf"(?<![\d.]){re.escape(repr(value))}", name, prior)
    return re.sub(r"[\d.]{15,}(e[-+]?\d+)?", lambda number: f"{float(number[0]):.12g}", prior)


def format_text_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Format `rows` of cells as a plain-text table. The columns indexed by `right` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def format_bullet_list(title: str, sentences: Sequence[str]) -> str:
    """Format `sentences` as a list under `title`, wrapped for a terminal; empty if there are none."""
    lines = [
        textwrap.fill(sentence, 100, initial_indent="- ", subsequent_indent="  ") for sentence in sentences
    ]
    return "\n".join([title, *lines]) if lines else ""


@dataclass(frozen=True, repr=False)
class Summary:
    """What ``fit`` and ``summary`` print. Index it, or call `to_dict`, for the fields of their JSON."""

    model: str
    n_data: int
    converged: bool
    seed: int
    sampler: str
    parameters: Mapping[str, Mapping[str, Any]]
    log_evidence: Mapping[str, float] | None
    details: Mapping[str, Any]
    notes: list[str]
    conventions: list[str]
    options: Mapping[str, Any]
    time_system: str | None
    time_offset: float | None
    run: str | None
    model_check: ModelCheck = NOT_RECORDED

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the JSON output."""
        return asdict(self) | {"model_check": self.model_check.to_dict()}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        status = "converged" if self.converged else "NOT CONVERGED: do not use these numbers"
        blocks = [
            f"{self.model}: {self.n_data} data, {self.sampler}, seed {self.seed}, {status}\n"
            + self._format_model_check(),
            self._format_parameter_table(),
        ]
        if self.log_evidence:
            blocks.append("ln Z = {value:.3f} ± {error:.3f}".format(**self.log_evidence))
        blocks += [
            self._format_mode_table(),
            format_bullet_list("Notes", self.notes),
            format_bullet_list("Conventions", self.conventions),
        ]
        return "\n\n".join(block for block in blocks if block)

    @property
    def shown(self) -> dict[str, Mapping[str, Any]]:
        """The parameters to display: all except the long vectors listed in ``details["folded"]``."""
        omitted_names = self.details.get("folded", ())
        return {
            name: row for name, row in self.parameters.items() if name.partition("[")[0] not in omitted_names
        }

    @property
    def folded(self) -> str:
        """A sentence that names the parameters that are not displayed; empty if there are none."""
        omitted_names = {name.partition("[")[0] for name in self.parameters.keys() - self.shown.keys()}
        return f"Also fitted, and in --json: {', '.join(sorted(omitted_names))}" * bool(omitted_names)

    def rows(self) -> list[list[str]]:
        """Return the parameter table as rows of text, header first."""
        rows = [["parameter", "median", "68%", "", "unit", "ESS", "R-hat", "prior"]]
        if all(row["sd"] is None for row in self.parameters.values()):
            rows[0][1:3] = "point estimate", ""
        for name, row in self.shown.items():
            ess = "" if row["ess_bulk"] is None else f"{row['ess_bulk']:.0f}"
            r_hat = "" if row["r_hat"] is None else f"{row['r_hat']:.3f}"
            prior = "fixed" if isinstance(row["prior"], float) else row["prior"] or "derived"
            rows.append([name, *format_estimate(row), row["unit"], ess, r_hat, prior])
        return rows

    def mode_rows(self) -> list[list[str]]:
        """Return the table of the highest-weight modes, header first; empty if there is one mode."""
        modes = self.details.get("modes", [])
        rows = [["mode", "weight", *modes[0]["parameters"]]] if modes else []
        for i, mode in enumerate(modes[:_MAX_DISPLAYED_MODES]):
            cells = (" ".join(format_estimate(row)) for row in mode["parameters"].values())
            rows.append([str(i), f"{mode['weight']:.3f} ± {mode['weight_error']:.3f}", *cells])
        return rows

    def _format_model_check(self) -> str:
        if self.model_check.passed is None:
            return f"The model was not checked: {self.model_check.reason}."
        return "The model check passed." if self.model_check.passed else "MODEL CHECK FAILED: see the notes."

    def _format_parameter_table(self) -> str:
        table = format_text_table(self.rows(), right=(1, 2, 3, 5, 6)) if self.shown else ""
        return "\n".join(part for part in (table, self.folded) if part)

    def _format_mode_table(self) -> str:
        table = format_text_table(self.mode_rows())
        if omitted_weights := [
            mode["weight"] for mode in self.details.get("modes", [])[_MAX_DISPLAYED_MODES:]
        ]:
            count, weight = len(omitted_weights), sum(omitted_weights)
            return f"{table}\n{count} more, with weight {weight:.3f} in all, are in the JSON."
        return table
