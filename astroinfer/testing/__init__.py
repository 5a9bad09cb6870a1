"""The conformance suite: what ``astroinfer plugins check`` and a plugin's own tests run."""

from astroinfer.testing.suite import CHECKS, Conformance, Finding, examine
from astroinfer.testing.trial import Trial

__all__ = ["CHECKS", "Conformance", "Finding", "Trial", "examine"]
