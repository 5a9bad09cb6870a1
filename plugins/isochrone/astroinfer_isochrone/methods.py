"""The methods paragraph and citations of a report."""

from pathlib import Path

from astroinfer.sdk import Methods, Run

_CREDITS = {
    "kepler": "The data are those of Kepler stars with TGAS parallaxes [@huber2017].",
    "pleiades": "The data are from Gaia DR3 [@gaia2023], for members of the Pleiades [@rebull2016].",
    "ruprecht147": "The data are from Gaia DR3 [@gaia2023], for members of Ruprecht 147 [@curtis2020].",
}


def describe_methods(run: Run) -> Methods:
    """Describe the model as the options of `run` define it. A user's grid gets no citation."""
    is_mist = run.options["grid"] == "mist"
    grid = "the MIST isochrones [@dotter2016; @choi2016]" if is_mist else "isochrones that we supplied"
    population_clause = ", as one population of a single age, metallicity and distance" * (
        run.model == "cluster"
    )
    text = (
        f"The stars were compared with {grid}{population_clause}, "
        "through a standard extinction law [@cardelli1989]."
    )
    if run.model == "isochrone" and "mass" not in run.given.get("priors", {}):
        text += " The prior on mass is a broken power law [@kroupa2001]."
    if run.model == "isochrone" and run.options.get("binaries"):
        text += " Each star was allowed an unresolved companion, whose mass ratio was integrated out."
    if run.options.get("parallax_offset") == "auto" and "parallax_offset" in run.data.columns:
        text += " The parallaxes were corrected for Gaia's zero point."
    return Methods(text, Path(__file__).with_name("references.bib"), credits=_CREDITS)
