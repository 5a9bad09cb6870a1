"""The methods text and citations of a report."""

from pathlib import Path

from astroinfer.sdk import Methods, Run

_DENSITY_DESCRIPTIONS = {
    "power": "a power law",
    "broken": "a broken power law",
    "double": "a power law with two breaks",
    "einasto": "an Einasto profile",
    "cored": "a cored power law",
}
_CREDITS = {
    "globular-clusters": "The data are the distances of Galactic globular clusters [@baumgardt2021].",
    "two-cones": "The stars are simulated.",
}


def describe_methods(run: Run) -> Methods:
    """Describe the model that the run's options specify.

    Parameters
    ----------
    run
        A finished halo fit.

    Returns
    -------
    Methods
        Text, bibliography and data credits.
    """
    text = (
        f"The tracers' density is {_DENSITY_DESCRIPTIONS[run.options['density']]} in the Galactocentric "
        "ellipsoidal radius, normalised over the survey's selection. Any errors of distance are Gaussian "
        "in the modulus, and were integrated out."
    )
    if "magnitude" in run.data.columns:
        text += " Each star's likelihood is conditional on its absolute magnitude."
    if coefficient := run.options.get("dust") != "none" and run.options.get("extinction_coefficient"):
        source = (
            "the total E(B-V) [@schlegel1998; @schlafly2011]"
            if run.options["dust"] == "auto"
            else "a dust map"
        )
        text += f" The magnitude limits are dimmed by {coefficient:g} times {source}."
    if isinstance(masks := run.options.get("substructure"), list) and masks:
        text += " Overdensities were found by a scan statistic, and masked."
    return Methods(text, Path(__file__).with_name("references.bib"), credits=_CREDITS)
