"""The registry of conformance checks, and their results."""

import textwrap
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from astroinfer.errors import InputError
from astroinfer.testing import design, gradients, priors, recovery, runfile, simulator
from astroinfer.testing.trial import CheckFailedError, NotApplicableError, Trial

PASSED, FAILED, INAPPLICABLE, NOT_RUN = "passed", "failed", "not applicable", "not run"


def _check_convergence(trial: Trial) -> str:
    if not trial.run.converged:
        raise CheckFailedError(trial.run.doubt.rstrip("."))
    return f"converged, with {trial.run.sampler}"


CHECKS: dict[str, Callable[[Trial], str]] = {
    "fit": _check_convergence,
    "priors": priors.check_normalisation,
    "gradients": gradients.check_gradients,
    "simulator": simulator.check_simulator,
    "recovery": recovery.check_recovery,
    "design": design.check_design,
    "forecast": design.check_forecast,
    "run-file": runfile.check_round_trip,
}
"""Each check returns a message, or raises `CheckFailedError` or `NotApplicableError`."""


@dataclass(frozen=True)
class Finding:
    """The result of one check of one model on one data set.

    Attributes
    ----------
    status
        ``passed``, ``failed``, ``not applicable``, or ``not run`` where there was no fit to check.
    detail
        What was measured, what is wrong, or why the check does not apply.
    model, case, check
        The names of the model, the data set and the check.
    """

    model: str
    case: str
    check: str
    status: str
    detail: str


@dataclass(frozen=True, repr=False)
class Conformance:
    """The results of the conformance suite for one plugin.

    Attributes
    ----------
    plugin
        The plugin's name.
    findings
        One result per model, case and check.
    """

    plugin: str
    findings: tuple[Finding, ...]

    @property
    def passed(self) -> bool:
        """Whether at least one check passed, and every applicable check did."""
        statuses = {finding.status for finding in self.findings}
        return statuses - {INAPPLICABLE} == {PASSED}

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """Return the results as JSON-serialisable data."""
        return {"plugin": self.plugin, "passed": self.passed, "checks": list(map(asdict, self.findings))}

    def __repr__(self) -> str:
        lines, title = [], ""
        for finding in self.findings:
            if title != (title := f"{finding.model}, on {finding.case}" if finding.case else finding.model):
                lines += ["", title]
            status = finding.status.upper() if finding.status == FAILED else finding.status
            prefix = f"  {finding.check:11}{status:16}"
            lines.append(
                textwrap.fill(finding.detail, 110, initial_indent=prefix, subsequent_indent=" " * len(prefix))
            )
        counts = Counter(finding.status for finding in self.findings)
        count_text = ", ".join(f"{count} {status}" for status, count in counts.items())
        verdict = "conforms" if self.passed else "DOES NOT CONFORM" if counts[FAILED] else "was not checked"
        return "\n".join([*lines, "", f"{self.plugin} {verdict}: {count_text}."]).lstrip()


def examine(model: str, case: str, fit: Callable[[], Trial], checks: Sequence[str] = ()) -> Iterator[Finding]:
    """Fit a model and run conformance checks on it. Any exception from the plugin is a failure.

    Parameters
    ----------
    model, case
        The names to record in the results.
    fit
        Runs the fit and returns its `Trial`.
    checks
        Keys of `CHECKS`; by default all.

    Returns
    -------
    iterator of Finding
        One result per check.
    """
    try:
        trial = fit()
    except Exception as error:
        yield Finding(model, case, "fit", FAILED, _describe_error(error))
        for name in (name for name in checks or CHECKS if name != "fit"):
            yield Finding(model, case, name, NOT_RUN, "there is no fit to check")
        return
    for name in checks or CHECKS:
        try:
            status, detail = PASSED, CHECKS[name](trial)
        except NotApplicableError as reason:
            status, detail = INAPPLICABLE, str(reason)
        except Exception as error:
            status, detail = FAILED, _describe_error(error)
        yield Finding(model, case, name, status, detail)


def _describe_error(error: Exception) -> str:
    """Return the message; for an unexpected exception, add its last line in a plugin, or else anywhere."""
    if isinstance(error, CheckFailedError | InputError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((entry for entry in reversed(frames) if "astroinfer_" in entry.filename), frames[-1])
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
