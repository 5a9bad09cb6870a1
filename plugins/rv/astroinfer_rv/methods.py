"""The methods text and citations of a report."""

from pathlib import Path

from astroinfer.sdk import Methods, Run
from astroinfer_rv.inference.planet_kernel import PlanetKernel

_RADVEL_CREDIT = "as distributed with RadVel [@fulton2018]."
_KIMA_CREDIT = "as distributed with kima [@faria2018]."
_CREDITS = {
    "51peg": f"The velocities are from Lick [@butler2006], {_KIMA_CREDIT}",
    "hd164922": f"The velocities are those of HD 164922 [@fulton2016], {_RADVEL_CREDIT}",
    "k2-24": f"The velocities are those of K2-24 [@petigura2016], {_RADVEL_CREDIT}",
    "k2-131": f"The velocities are those of K2-131 [@dai2017], {_RADVEL_CREDIT}",
    "hd106252": f"The velocities are from the sources in the files' headers, {_KIMA_CREDIT}",
    "corot7": f"The velocities are from HARPS, {_KIMA_CREDIT}",
    "loredo": "The velocities are simulated, after an example of adaptive exploration [@loredo2004].",
}
_TREND_DESCRIPTIONS = {
    0: "",
    1: ", a linear trend",
    2: ", a quadratic trend",
    "auto": ", an optional quadratic trend",
}
_NOISE_DESCRIPTIONS = {
    "auto": " The posterior is averaged over noise models with and without each of these, where the sampling "
    "could show it: noise shared within a night, stellar rotation and a magnetic cycle as damped oscillators "
    "[@foremanmackey2017], exponentially correlated noise, annual terms, and outliers.",
    "white": "",
    "sho": " Correlated noise was a Gaussian process, that of a damped oscillator [@foremanmackey2017].",
    "quasiperiodic": " Correlated noise was a quasi-periodic Gaussian process.",
}


def describe_methods(run: Run) -> Methods:
    """Describe the model that the run's options define.

    Parameters
    ----------
    run
        The finished fit.

    Returns
    -------
    Methods
        The text, bibliography, sampler description and data credits.
    """
    options = {**run.options, **run.details.get("settled", {})}
    planet_count = options["planets"]
    trend = _TREND_DESCRIPTIONS[options["trend"]]
    text = (
        f"The model has {planet_count} Keplerian orbit{'s' * (planet_count != 1)}{trend}, "
        f"and an offset and a jitter for each instrument.{_NOISE_DESCRIPTIONS[options['noise']]}"
    )
    if planet_count:
        text += " Kepler's equation was solved without iteration [@markley1995]."
    if planet_count > 1 and options.get("stability"):
        text += " Crossing orbits had no prior weight."
    if names := run.details.get("indicators"):
        text += (
            f" The rotation, its derivative and the cycle were conditioned on {', '.join(names)} "
            "[@rajpaul2015]."
        )
    if options["indicators"]:
        text += f" The velocities depend linearly on {', '.join(options['indicators'])}."
    if options["outliers"]:
        text += " The residuals follow Student's t distribution."
    if "planet_count" in run.details:
        text += " The number of planets is the most probable, given the evidence for each."
    sampler = "annealed sequential Monte Carlo [@delmoral2006]" * (run.sampler == PlanetKernel.name)
    return Methods(text, Path(__file__).with_name("references.bib"), sampler, _CREDITS)
