"""The prior of an element of a NumPyro site, which the model evaluates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SitePrior:
    """A marker of a free parameter whose density is part of its model's joint prior.

    Attributes
    ----------
    text
        The description that a run stores. It has the syntax of ``--prior`` if the arguments are constants.
    """

    text: str

    def __str__(self) -> str:
        return self.text
