"""The result of the model check that follows every fit."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelCheck:
    """Whether the fitted model describes the data. The run file stores these field names.

    Attributes
    ----------
    passed
        True or False; None if the model was not checked.
    failures
        One sentence for each failed test, with its likely cause.
    reason
        Why the model was not checked; empty if it was.
    """

    passed: bool | None = None
    failures: tuple[str, ...] = ()
    reason: str = ""

    @property
    def status(self) -> str:
        """``passed``, ``failed`` or ``not checked``."""
        return {True: "passed", False: "failed", None: "not checked"}[self.passed]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the JSON output. ``reason`` is present only if `passed` is None."""
        fields = {"passed": self.passed, "failures": list(self.failures)}
        return fields | {"reason": self.reason} if self.passed is None else fields


NOT_RECORDED = ModelCheck(reason="the run has no record of a model check")
