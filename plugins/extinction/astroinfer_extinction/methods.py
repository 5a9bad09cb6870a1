"""The methods text and citations of a report."""

from pathlib import Path

from astroinfer.sdk import Methods, Run

_PROFILE_DESCRIPTIONS = {
    "monotone": "a function of distance that never decreases: smooth, with any sharp steps that the evidence "
    "favours",
    "saturating": "a function of distance that saturates exponentially",
    "clouds": "a function of distance with a step at each cloud",
}
_HIPPARCOS_CREDIT = (
    "The parallaxes are from Hipparcos [@vanleeuwen2007], and each reddening is the star's colour less that "
    "of a dwarf of its spectral type [@pecaut2013]."
)
_CREDITS = {
    "ophiuchus": _HIPPARCOS_CREDIT,
    "south-pole": _HIPPARCOS_CREDIT,
    "shrinkage": "The stars are simulated.",
}
_SAMPLER_DESCRIPTION = "Hamiltonian Monte Carlo, alternating with Metropolis jumps [@sharma2017]"
_MAP_SAMPLER_DESCRIPTION = "a Gaussian approximation by iteratively reweighted least squares"


def describe_methods(run: Run) -> Methods:
    """Describe the model that the run's options specify.

    Parameters
    ----------
    run
        A finished extinction fit.

    Returns
    -------
    Methods
        Text, bibliography and data credits.
    """
    text = (
        f"Each star's true reddening scatters about {_PROFILE_DESCRIPTIONS[run.options['profile']]}. The "
        "stars' true distances and reddenings were integrated out."
    )
    if "map" in run.details:
        text = "In each layer of distance, the dust is a Gaussian process on the sky with fitted variances."
    if "magnitude_limit" in run.details:
        text += " The magnitude limit was modelled, with a luminosity function fitted to the same stars."
    if "cloud_count" in run.details:
        text += " The number of clouds is the most probable, given the evidence for each."
    return Methods(
        text,
        Path(__file__).with_name("references.bib"),
        _MAP_SAMPLER_DESCRIPTION if "map" in run.details else _SAMPLER_DESCRIPTION,
        _CREDITS,
    )
