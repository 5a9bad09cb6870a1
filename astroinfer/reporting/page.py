"""Assembly of a report's page. A section that fails records the reason and does not affect the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from astroinfer.errors import InputError
from astroinfer.reporting.rendering import render_fragment, render_page


@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained HTML page, which a notebook displays.

    Attributes
    ----------
    html
        The page's source.
    converged
        Whether every run converged.
    missing
        For each part that could not be rendered, its `section`, its `run` (empty if not specific to one)
        and the `reason`.
    path
        The saved file, if any.
    """

    html: str
    converged: bool
    missing: Sequence[Mapping[str, str]] = ()
    path: Path | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "report": self.path and str(self.path),
            "converged": self.converged,
            "missing": list(self.missing),
        }

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        omissions = [
            f"- {omission['section']}{omission['run'] and ' of '}{omission['run']}: {omission['reason']}"
            for omission in self.missing
        ]
        heading = f"Report: {self.path or 'not saved'}" + " (NOT CONVERGED)" * (not self.converged)
        return "\n".join([heading, *["Left out"] * bool(omissions), *omissions])

    def _repr_html_(self) -> str:
        return str(render_fragment("notebook_frame", self.html))


@dataclass
class Page:
    """The sections of a report, in insertion order."""

    sections: dict[str, list[str]] = field(default_factory=dict)
    missing: list[dict[str, str]] = field(default_factory=list)

    def add(self, section: str, render: Callable[[], str], run: str = "") -> bool:
        """Append a fragment to a section, or the reason for its failure.

        Parameters
        ----------
        section
            Title of the section.
        render
            Returns the HTML fragment.
        run
            Name of the run, used as a subheading if not empty.

        Returns
        -------
        bool
            Whether `render` succeeded.
        """
        fragments = self.sections.setdefault(section, [])
        if run and (heading := render_fragment("heading", run)) not in fragments:
            fragments.append(heading)
        try:
            fragments.append(render())
        except Exception as error:  # an exception in one plugin's plot must not abort the report
            reason = (
                str(error)
                if isinstance(error, InputError)
                else f"It failed with {type(error).__name__}: {error}"
            )
            fragments.append(render_fragment("omission", reason))
            self.missing.append({"section": section, "run": run, "reason": reason})
            return False
        return True

    def render_html(self, title: str, verdicts: Sequence[str]) -> str:
        """Render the page, with `verdicts` above its sections."""
        return render_page(title=title, verdicts=verdicts, sections=self.sections)
