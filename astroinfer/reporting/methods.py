"""The methods paragraph of a report, with BibTeX entries for its citations."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from astroinfer.model.hierarchical.interim_priors import INTERIM_PRIOR_COLUMN
from astroinfer.reporting.latex import escape_latex
from astroinfer.runs.run import Run

BIBLIOGRAPHY = Path(__file__).with_name("references.bib")
CHECK_SENTENCE = (
    "The fit was checked against data simulated from the posterior, and influential points were sought by "
    "Pareto-smoothed importance sampling [@vehtari2024]."
)
COMPARISON_SENTENCE = (
    "Models were compared by their evidence, and by leave-one-out cross-validation [@vehtari2017]."
)
BRIDGE_SENTENCE = "The evidence was computed by bridge sampling [@meng1996]."
PLAN_SENTENCE = (
    "Further observations were ranked by their expected information gain [@lindley1956; @loredo2004]."
)
_PSIS_TEXT = "corrected by Pareto-smoothed importance weights [@vehtari2024]"
_ADVI = f"automatic differentiation variational inference [@kucukelbir2017; @cabezas2024], {_PSIS_TEXT}"
_SAMPLERS = {
    "nuts": "the No-U-Turn sampler [@hoffman2014]",
    "hmc": "Hamiltonian Monte Carlo [@sharma2017], using BlackJAX [@cabezas2024]",
    "metropolis": "the adaptive Metropolis-Hastings algorithm [@sharma2017]",
    "gibbs": "a Gibbs sampler [@sharma2017]",
    "emcee": "the ensemble sampler emcee [@foremanmackey2013]",
    "smc": "tempered sequential Monte Carlo [@delmoral2006]",
    "laplace": f"Laplace's approximation, {_PSIS_TEXT}",
    "vi": _ADVI,
    "vi-meanfield": f"mean-field {_ADVI}",
    "subsample": "Hamiltonian Monte Carlo on subsamples of the data",
    "pseudo-marginal": "pseudo-marginal Metropolis-Hastings [@andrieu2009]",
    "noisy": "an approximate Metropolis-Hastings chain, with the likelihood estimated anew at each step",
    "importance": "importance sampling",
}
_CITATION = re.compile(r"\[(@\w+(?:; @\w+)*)\]")


def read_bibliography(paths: Iterable[Path]) -> dict[str, str]:
    """Read BibTeX entries by key.

    Parameters
    ----------
    paths
        BibTeX files in which each entry starts a line and has one field per line.
    """
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    entries = (chunk.strip() for chunk in re.split(r"(?m)^(?=@)", text) if chunk.startswith("@"))
    return {entry.partition("{")[2].partition(",")[0].strip(): entry for entry in entries}


def describe_fit(run: Run, domain: str = "", sampler: str = "") -> list[str]:
    """Describe how a run was fitted.

    Parameters
    ----------
    run
        The fitted run.
    domain
        The plugin's description of its model.
    sampler
        The plugin's description of its sampler, if it has one.

    Returns
    -------
    list[str]
        Sentences with ``[@key]`` citations.
    """
    uses_stored_draws = INTERIM_PRIOR_COLUMN in run.data.columns
    kind = "object" if uses_stored_draws else "data point"
    texts = [
        f"We fitted the {run.model} model to {len(run.data):,} {kind}{'s' * (len(run.data) != 1)} with "
        f"astroinfer {run.versions.get('astroinfer', '')}, which is built on JAX [@bradbury2018], NumPyro "
        "[@phan2019] and Astropy [@astropy2022].",
        domain,
        "Each object's stored draws were reweighted from the prior that they were made under [@hogg2010]."
        * uses_stored_draws,
    ]
    if run.point and run.quantities:
        texts.append(f"We give the posterior's peak, found by the method {run.sampler}, with no uncertainty.")
    else:
        method = sampler or _SAMPLERS.get(run.sampler, f"the method {run.sampler}")
        texts.append(f"Posterior draws were made with {method}.")
    if modes := run.details.get("modes"):
        weight = modes[0]["weight"]
        texts.append(
            f"Of its {len(modes)} modes we quote the most probable, with {weight:.1%} of the probability."
        )
    if convergence_text := describe_convergence(run):
        texts.append(f"{convergence_text[:-1]} [@vehtari2021].")
    texts += [
        BRIDGE_SENTENCE * (run.details.get("evidence") == "bridge"),
        "The fit did not converge." * (not run.converged),
    ]
    return [text for text in texts if text]


def describe_convergence(run: Run) -> str:
    """Describe the maximum R-hat and minimum bulk ESS, or return "" for a method without chains.

    Parameters
    ----------
    run
        The fitted run.
    """
    quantities = [quantity for quantity in run.quantities.values() if quantity.r_hat and quantity.ess_bulk]
    if not quantities:
        return ""
    r_hat = max(quantity.r_hat or 0 for quantity in quantities)
    ess = min(quantity.ess_bulk or 0 for quantity in quantities)
    return f"The largest R-hat was {r_hat:.3f}, and the minimum bulk effective sample size {ess:,.0f}."


@dataclass(frozen=True)
class Paragraphs:
    """Text with ``[@key; @key]`` citations, and BibTeX entries by key. Unknown keys remain literal text."""

    texts: tuple[str, ...]
    entries: Mapping[str, str]

    def format_plain(self) -> list[str]:
        """Format the paragraphs with author-year citations."""
        return [
            "".join(
                f"({'; '.join(map(self._format_citation, keys))})" if keys else segment
                for segment, keys in self._split_citations(text)
            )
            for text in self.texts
        ]

    def format_latex(self) -> str:
        """Format the paragraphs as LaTeX, with natbib's ``\\citep``."""
        return "\n\n".join(
            "".join(
                rf"\citep{{{','.join(keys)}}}" if keys else escape_latex(segment)
                for segment, keys in self._split_citations(text)
            )
            for text in self.texts
        )

    def format_bibtex(self) -> str:
        """Return the BibTeX entries that are cited."""
        cited = {key for text in self.texts for _, keys in self._split_citations(text) for key in keys}
        return "\n\n".join(self.entries[key] for key in sorted(cited)) + "\n"

    def _split_citations(self, text: str) -> list[tuple[str, list[str]]]:
        segments = []
        for i, segment in enumerate(_CITATION.split(text)):
            keys = segment.replace("@", "").split("; ")
            is_citation = i % 2 and all(key in self.entries for key in keys)
            segments.append((f"[{segment}]" if i % 2 else segment, keys if is_citation else []))
        return segments

    def _format_citation(self, key: str) -> str:
        fields = dict(re.findall(r"(?m)^\s*(author|year)\s*=\s*(.*?),?\s*$", self.entries[key]))
        author, year = (re.sub(r'[{}"]', "", fields.get(name, "")) for name in ("author", "year"))
        names = [full_name.partition(",")[0].strip() for full_name in author.split(" and ")]
        use_et_al = len(names) > 2 or names[-1] == "others"
        return f"{f'{names[0]} et al.' if use_et_al else ' & '.join(names)} {year}".strip() or key
