"""The counts that ``clouds=auto`` and ``steps=auto`` compare, and their prior weights."""

from functools import partial

from astroinfer.sdk import ModelSelection, Problem, Variant, Variants

MAX_STEPS = 6
_PRIOR_ODDS_PER_CLOUD, _PRIOR_ODDS_PER_STEP = 0.5, 0.2
_MAX_LOG_PROBABILITY_DROP = 1.0


def list_variants(problem: Problem) -> Variants | None:
    """Return a variant for each count, or None if the options of `problem` determine one model."""
    if problem.options["steps"] == "auto":
        return Variants(
            [Variant(str(n), {"steps": n}, _PRIOR_ODDS_PER_STEP**n) for n in range(MAX_STEPS + 1)],
            "step count",
            max_log_probability_drop=0.0,
            probability_key="step_count",
            evidence_key="step_evidence",
            describe=_describe_step_counts,
        )
    if problem.options["clouds"] != "auto" or problem.options["nside"]:
        return None
    max_count = problem.options["max_clouds"]
    return Variants(
        [Variant(str(n), {"clouds": n}, _PRIOR_ODDS_PER_CLOUD**n) for n in range(max_count + 1)],
        "cloud count",
        max_log_probability_drop=_MAX_LOG_PROBABILITY_DROP,
        probability_key="cloud_count",
        evidence_key="cloud_evidence",
        describe=partial(_describe_cloud_counts, max_count),
    )


def _describe_step_counts(selection: ModelSelection) -> list[str]:
    label = selection.best_label
    note = f"The profile is smooth, with {label if label != '0' else 'no'} sharp step{'s' * (label != '1')}."
    rivals = [name for name, p in selection.probabilities.items() if p > 0.1 and name != label]
    return [note + "".join(f" The data also allow {name}: compare --set steps={name}." for name in rivals)]


def _describe_cloud_counts(max_count: int, selection: ModelSelection) -> list[str]:
    listing = ", ".join(
        f"{label} ({probability:.1%})" for label, probability in selection.probabilities.items()
    )
    notes = [
        f"The number of clouds is {listing}, from its evidence, and a prior that halves with each cloud. "
        f"The parameters are for {selection.best_label}."
    ]
    if selection.probabilities.get(str(max_count), 0) > 0.3:
        notes.append(
            "The count max_clouds has a high probability. Raise max_clouds, or try profile=monotone."
        )
    return notes
