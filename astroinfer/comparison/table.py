"""Comparison of several runs of the same data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from astroinfer.comparison.criteria import Criterion, compute_plug_in_criteria, compute_predictive_criteria
from astroinfer.comparison.evidence import estimate_run_evidence
from astroinfer.comparison.fitted_model import FittedModel
from astroinfer.comparison.prior_sensitivity import compute_prior_sensitivity
from astroinfer.comparison.refits import RefitError, compute_wbic, cross_validate, generate_test_sets
from astroinfer.errors import InputError
from astroinfer.inference.importance.psis import MAX_PARETO_K
from astroinfer.model.whole_data import WholeDataLikelihood
from astroinfer.runs.run import Run
from astroinfer.runtime.progress import Progress, ignore_progress

# Kass and Raftery's (1995) wording, by 2 ln B.
_EVIDENCE_CATEGORIES = (
    (10, "very strong"),
    (6, "strong"),
    (2, "positive"),
    (0, "not worth more than a bare mention"),
)


@dataclass(frozen=True)
class ComparisonEntry:
    """One run's results in a comparison.

    Attributes
    ----------
    log_bayes_factor
        Value and error, relative to the run of highest evidence.
    against
        Kass and Raftery's category of the evidence against this run.
    criteria
        By name, the `value` and `penalty`, and the `difference` from the best run with its `error`.
    prior_sensitivity
        Change in ln Z on widening the priors of the parameters that not all runs have.
    """

    name: str
    model: str
    n_parameters: int
    log_evidence: Mapping[str, float]
    log_bayes_factor: Mapping[str, float]
    probability: float
    against: str
    criteria: Mapping[str, Mapping[str, float | None]]
    pareto_k: Mapping[str, float]
    prior_sensitivity: Mapping[str, Any] | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def compare_runs(
    runs: Sequence[FittedModel],
    rng: np.random.Generator,
    *,
    cv: str | None = None,
    with_wbic: bool = False,
    progress: Progress = ignore_progress,
) -> tuple[list[ComparisonEntry], list[str]]:
    """Compare runs of the same data by evidence and information criteria.

    Parameters
    ----------
    runs
        The runs and their models.
    rng
        Random number generator.
    cv
        Cross-validation scheme, if any.
    with_wbic
        Whether to compute WBIC.
    progress
        Callback that takes a label and the completed fraction.

    Returns
    -------
    tuple[list[ComparisonEntry], list[str]]
        One entry for each run, and notes.
    """
    for other in runs[1:]:
        _check_same_data(runs[0], other)
    notes: list[str] = []
    has_same_rows = len({np.shape(_get_observed_values(fitted)) for fitted in runs}) == 1
    missing_terms = {
        fitted.name: likelihood.not_pointwise
        for fitted in runs
        if isinstance(likelihood := fitted.posterior.likelihood, WholeDataLikelihood)
        and likelihood.not_pointwise
    }
    for name, remedy in missing_terms.items():
        notes.append(
            f"The likelihood of {name} is one term, so only evidences are compared. For more, {remedy}."
        )
        has_same_rows = with_wbic = False
    test_sets = generate_test_sets(cv, len(runs[0].posterior.likelihood), rng) if cv and has_same_rows else []
    evidences, criteria, pareto_summaries = [], [], []
    for i, fitted in enumerate(runs):
        progress(f"Comparing {fitted.name}", i / len(runs))
        evidences.append(fitted.run.log_evidence or estimate_run_evidence(fitted, rng)._asdict())
        run_criteria, k = compute_predictive_criteria(fitted)
        pareto_summaries.append({"max": float(k.max()), "above_limit": int((k > MAX_PARETO_K).sum())})
        try:
            run_criteria |= {"wbic": compute_wbic(fitted, rng)} if with_wbic else {}
            if test_sets:
                run_criteria["cv"] = cross_validate(
                    fitted, test_sets, rng, partial(progress, f"Refitting {fitted.name}")
                )
        except RefitError as error:
            notes.append(f"A refit of {fitted.name} did not converge, so a criterion is left out: {error}.")
        criteria.append(compute_plug_in_criteria(fitted) | run_criteria if has_same_rows else {})
    if not has_same_rows and not missing_terms:
        notes.append("The models group the data differently, so only their evidences can be compared.")
    if unreliable_names := [
        fitted.name
        for fitted, k in zip(runs, pareto_summaries, strict=True)
        if k["above_limit"] and has_same_rows
    ]:
        notes.append(
            f"In {', '.join(unreliable_names)}, single rows dominate the fit (Pareto k above "
            f"{MAX_PARETO_K}), so "
            "LOO and WAIC are too optimistic there. Refit with --cv loo, or --cv 10-fold."
        )

    free_names = [{p.name for p in fitted.posterior.parameters if p.free} for fitted in runs]
    result = []
    for i, (fitted, evidence_fields) in enumerate(
        zip(runs, _generate_evidence_fields(evidences), strict=True)
    ):
        result.append(
            ComparisonEntry(
                name=fitted.name,
                model=fitted.run.model,
                n_parameters=fitted.posterior.size,
                **evidence_fields,
                criteria={
                    name: _compare_with_best(criterion, [c[name] for c in criteria if name in c])
                    for name, criterion in criteria[i].items()
                },
                pareto_k=pareto_summaries[i],
                prior_sensitivity=compute_prior_sensitivity(
                    fitted, sorted(free_names[i] - set.intersection(*free_names))
                ),
            )
        )
    return result, notes


def compare_by_evidence(runs: Sequence[tuple[str, Run]]) -> list[ComparisonEntry]:
    """Compare runs whose model has no likelihood hook but computes its own evidence.

    Parameters
    ----------
    runs
        Pairs of name and run. Each ``details["evidence_of"]`` is a digest of the measurements that the
        evidence describes.

    Returns
    -------
    list[ComparisonEntry]
        One entry for each run, without criteria.
    """
    (first_name, first_run), result = runs[0], []
    for (name, run), evidence_fields in zip(
        runs, _generate_evidence_fields([run.log_evidence or {} for _, run in runs]), strict=True
    ):
        if not run.converged:
            raise InputError(f"{name} cannot be used. {run.doubt}")
        if run.details["evidence_of"] != first_run.details["evidence_of"]:
            raise InputError(f"{first_name} and {name} cannot be compared: they fit different measurements.")
        parameter_count = sum(
            bool(np.ptp(x)) and n in run.details.get("priors", run.draws) for n, x in run.draws.items()
        )
        empty_fields: dict[str, Any] = {"criteria": {}, "pareto_k": {}, "prior_sensitivity": None}
        result.append(
            ComparisonEntry(
                name, run.model, parameter_count * len(run.data), **evidence_fields, **empty_fields
            )
        )
    return result


def _generate_evidence_fields(evidences: Sequence[Mapping[str, float]]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each `ComparisonEntry` that depend only on the evidences."""
    values, errors = np.transpose([(evidence["value"], evidence["error"]) for evidence in evidences])
    best_index = int(values.argmax())
    for i, evidence in enumerate(evidences):
        log_bayes_factor = float(values[i] - values[best_index])
        error = float(np.hypot(errors[i], errors[best_index]))
        yield {
            "log_evidence": evidence,
            "log_bayes_factor": {"value": log_bayes_factor, "error": error * (i != best_index)},
            "probability": float(np.exp(values[i] - np.logaddexp.reduce(values))),
            "against": ""
            if i == best_index
            else next(category for limit, category in _EVIDENCE_CATEGORIES if -2 * log_bayes_factor >= limit),
        }


def _compare_with_best(criterion: Criterion, competitors: Sequence[Criterion]) -> dict[str, float | None]:
    best, error = min(competitors, key=lambda competitor: competitor.value), None
    if criterion.terms is not None and best.terms is not None and len(best.terms) > 1:
        error = float(np.std(criterion.terms - best.terms, ddof=1) * np.sqrt(len(best.terms)))
    difference = criterion.value - best.value
    return {"value": criterion.value, "penalty": criterion.penalty, "difference": difference, "error": error}


def _get_observed_values(fitted: FittedModel) -> np.ndarray:
    likelihood = fitted.posterior.likelihood
    return np.where(likelihood.rows.get("seen", True), likelihood.rows[likelihood.observed], np.nan)


def _check_same_data(first: FittedModel, other: FittedModel) -> None:
    """Raise `InputError` unless both runs model the same measurements, as a Bayes factor requires."""
    first_columns, other_columns = first.run.data.columns, other.run.data.columns
    prefix = f"{first.name} and {other.name} cannot be compared:"
    remedy = "Fit both to the same rows, in the same order and units."
    if len(first.run.data) != len(other.run.data):
        raise InputError(f"{prefix} they have {len(first.run.data)} and {len(other.run.data)} rows. {remedy}")
    for role in (
        role for role in first_columns if role in other_columns and first_columns[role].dtype.kind == "f"
    ):
        if not _are_close(first_columns[role], other_columns[role]):
            raise InputError(f"{prefix} their columns for {role} differ. {remedy}")
    for name in first.run.data.arrays.keys() & other.run.data.arrays.keys():
        if not np.array_equal(
            first.run.data.arrays[name].astype(str), other.run.data.arrays[name].astype(str)
        ):
            raise InputError(f"{prefix} their data for {name} differ. {remedy}")
    measured = [_get_observed_values(fitted) for fitted in (first, other)]
    if any(np.isnan(values).all() for values in measured):  # a bare log-likelihood does not name its data
        measured = [np.zeros(0)] * 2
    if measured[0].shape != measured[1].shape:
        measured = [np.sort(values[np.isfinite(values)]) for values in measured]
    if not _are_close(*measured):
        raise InputError(f"{prefix} their models describe different measurements, or group them differently.")
    if _get_selection_identity(first) != _get_selection_identity(other):
        raise InputError(
            f"{prefix} their selections differ. The selection is part of the data: use one for both."
        )


def _get_selection_identity(fitted: FittedModel) -> str:
    """Return text that differs between selections; empty without one."""
    identity = integral.identity if (integral := fitted.posterior.likelihood.integral) else ""
    return identity if isinstance(identity, str) else identity()


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-12, atol=0, equal_nan=True)
