"""Model selection and averaging over the variants that a plugin lists."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.importance.bridge_sampling import Evidence
from astroinfer.inference.kernel import Kernel
from astroinfer.inference.results import InferenceResult
from astroinfer.model.definition import Draws
from astroinfer.model.names import split_name
from astroinfer.runs.run import Average

_MIN_AVERAGED_PROBABILITY = 1e-3
_MAX_AVERAGED_DRAWS = 8192
_CHAIN_COUNT = 4
_PRELIMINARY_MARGIN = 5.0  # allowance for the error of a preliminary Bayes factor near the decision
_MAX_PRELIMINARY_DEFICIT = 40.0  # a first estimate of ln Z can be tens too low where the signal is strong


@dataclass(frozen=True)
class Variant:
    """One of several alternative models.

    Attributes
    ----------
    label
        Its name in the results, such as ``"2"`` for two planets.
    options
        The values of the model's options that select it.
    prior_weight
        Proportional to its prior probability.
    """

    label: str
    options: Mapping[str, Any]
    prior_weight: float = 1.0


@dataclass(frozen=True)
class Variants:
    """The alternatives of one fit, in the order in which they are tried.

    Attributes
    ----------
    alternatives
        From the simplest to the most complex.
    subject
        What the variants differ in, for messages: ``planet count``.
    null_values
        For nested variants: by parameter name without its index, the value at which the last variant
        reduces to one that lacks the parameter, such as an amplitude of 0. Plans then use all variants.
    min_log_bayes_factor
        Later variants are skipped once one improves on its predecessor by less than this in ln Z.
    max_log_probability_drop
        Likewise once a variant's log probability is this far below the best.
    probability_key, evidence_key
        The keys in `Run.details` of the probabilities and the evidences, each a dict by label.
    describe
        Takes the `ModelSelection`, and returns notes that replace the default one.
    """

    alternatives: Sequence[Variant]
    subject: str = "variant"
    null_values: Mapping[str, float] = field(default_factory=dict)
    min_log_bayes_factor: float = -math.inf
    max_log_probability_drop: float = math.inf
    probability_key: str = "variant_probabilities"
    evidence_key: str = "variant_evidences"
    describe: Callable[[ModelSelection], Sequence[str]] | None = None


@dataclass
class ModelSelection:
    """The variants that were fitted, by label. A model that lists none has one, with the empty label.

    Attributes
    ----------
    variants, kernels, evidences
        Each variant, its sampler, and its ln Z. `evidences` is empty if there was nothing to select.
    """

    variants: dict[str, Variant] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    evidences: dict[str, Evidence] = field(default_factory=dict)

    @property
    def log_weights(self) -> dict[str, float]:
        """Each variant's log posterior probability, up to a constant."""
        return {
            label: math.log(variant.prior_weight) + (self.evidences[label].value if self.evidences else 0.0)
            for label, variant in self.variants.items()
        }

    @property
    def probabilities(self) -> dict[str, float]:
        """Each variant's posterior probability."""
        log_weights = np.array(list(self.log_weights.values()))
        return dict(
            zip(self.variants, np.exp(log_weights - np.logaddexp.reduce(log_weights)).tolist(), strict=True)
        )

    @property
    def best_label(self) -> str:
        """The label of the most probable variant."""
        return max(self.variants, key=self.log_weights.__getitem__)

    def collect_draws(self, best_draws: Draws) -> dict[str, Draws]:
        """Return by label the draws of each variant with a probability over 0.1%, given the best one's."""
        return {
            label: best_draws if label == self.best_label else self.kernels[label].collect_draws()
            for label, probability in self.probabilities.items()
            if probability > _MIN_AVERAGED_PROBABILITY
        }


def select_variant(
    variants: Variants,
    create_kernel: Callable[[Variant], Kernel],
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> tuple[InferenceResult, ModelSelection]:
    """Estimate each variant's evidence, and sample the most probable one to convergence.

    Parameters
    ----------
    variants
        The alternatives, with their prior weights.
    create_kernel
        Returns the sampler of one variant.
    criteria
        The target ESS and the budget.
    rng
        The random generator.

    Returns
    -------
    result : InferenceResult
        The most probable variant's, with the probabilities and evidences of all.
    selection : ModelSelection
    """
    selection = _screen_variants(variants, create_kernel, criteria, rng)
    results: dict[str, InferenceResult] = {}
    while (label := selection.best_label) not in results:  # More draws may change which is most probable.
        results[label] = selection.kernels[label].sample(criteria)
        selection.evidences[label] = selection.kernels[label].estimate_evidence()
    result = results[label]
    details = {
        variants.probability_key: selection.probabilities,
        variants.evidence_key: {name: evidence._asdict() for name, evidence in selection.evidences.items()},
    }
    notes = variants.describe(selection) if variants.describe else [_describe_selection(variants, selection)]
    result = replace(
        result,
        failure_reason=result.failure_reason or _check_evidences(variants, selection),
        notes=(*notes, *result.notes),
        details={**details, **result.details},
        log_evidence=selection.evidences[label]._asdict(),
        selected_options=selection.variants[label].options,
        average=_average_nested_variants(variants, selection, result.draws),
    )
    return result, selection


def average_draws(
    draws_by_label: Mapping[str, Draws],
    probabilities: Mapping[str, float],
    embed: Callable[[str, Draws], Draws],
) -> dict[str, np.ndarray]:
    """Mix the draws of several variants in proportion to their probabilities.

    Parameters
    ----------
    draws_by_label
        Each variant's draws by parameter name.
    probabilities
        By label.
    embed
        Takes a label and a flat subset of that variant's draws, and returns them as draws of the largest
        variant.

    Returns
    -------
    dict
        Equally weighted draws by parameter name, each of shape (4, draws).
    """
    weights = np.array([probabilities[label] for label in draws_by_label])
    weights /= weights.sum()
    available = np.array([next(iter(draws.values())).size for draws in draws_by_label.values()])
    total = int(min(_MAX_AVERAGED_DRAWS, (available / weights).min())) // _CHAIN_COUNT * _CHAIN_COUNT
    counts = np.diff(np.rint(np.cumsum([0, *weights]) * total).astype(int))
    blocks, quantiles = [], [(np.arange(count) + 0.5) / max(count, 1) for count in counts]
    for (label, draws), levels in zip(draws_by_label.items(), quantiles, strict=True):
        blocks.append(
            embed(label, {name: x.ravel()[(levels * x.size).astype(int)] for name, x in draws.items()})
        )
    order = np.argsort(np.concatenate(quantiles))
    return {
        name: np.concatenate([block[name] for block in blocks])[order].reshape(_CHAIN_COUNT, -1)
        for name in blocks[0]
    }


def _screen_variants(
    variants: Variants,
    create_kernel: Callable[[Variant], Kernel],
    criteria: StoppingCriteria,
    rng: np.random.Generator,
) -> ModelSelection:
    """Start the variants in order until the search ends, and screen those that affect a decision."""
    selection, screened_labels, previous_label = ModelSelection(), set[str](), None

    def screen_variant(label: str) -> None:
        if label not in screened_labels:
            screened_labels.add(label)
            selection.kernels[label].screen(criteria)
            selection.evidences[label] = selection.kernels[label].estimate_evidence()

    def is_last_variant(label: str, previous_label: str, margin: float) -> bool:
        log_weights = selection.log_weights
        log_bayes_factor = selection.evidences[label].value - selection.evidences[previous_label].value
        return (
            log_bayes_factor < variants.min_log_bayes_factor + margin
            or max(log_weights.values()) - log_weights[label] > variants.max_log_probability_drop - margin
        )

    for index, variant in enumerate(variants.alternatives):
        label, kernel = variant.label, create_kernel(variant)
        criteria.progress(f"Evidence of {variants.subject} {label}", index / len(variants.alternatives))
        kernel.start(criteria, rng, None if previous_label is None else selection.kernels[previous_label])
        selection.variants[label], selection.kernels[label] = variant, kernel
        if kernel.has_preliminary_evidence:
            # Starting a kernel may refine its predecessor.
            selection.evidences |= {name: x.estimate_evidence() for name, x in selection.kernels.items()}
        else:
            screen_variant(label)
        if previous_label is not None and is_last_variant(label, previous_label, _PRELIMINARY_MARGIN):
            screen_variant(previous_label)
            screen_variant(label)
            if is_last_variant(label, previous_label, 0.0):
                break
        previous_label = label
    while unscreened := {k: v for k, v in selection.log_weights.items() if k not in screened_labels}:
        label = max(unscreened, key=unscreened.__getitem__)
        if unscreened[label] < max(selection.log_weights.values()) - _MAX_PRELIMINARY_DEFICIT:
            break
        screen_variant(label)
    return selection


def _check_evidences(variants: Variants, selection: ModelSelection) -> str:
    for label, probability in selection.probabilities.items():
        thresholds, error = selection.kernels[label].thresholds, selection.evidences[label].error
        if not (
            probability <= thresholds.min_variant_probability or error <= thresholds.max_log_evidence_error
        ):
            return (
                f"the evidence of {variants.subject} {label} is uncertain by {error:.1f} in ln Z. "
                "Try a larger --budget, or narrower priors"
            )
    return ""


def _describe_selection(variants: Variants, selection: ModelSelection) -> str:
    listing = ", ".join(
        f"{label} ({probability:.1%})" for label, probability in selection.probabilities.items()
    )
    return (
        f"The {variants.subject} is {listing}, from the evidences and the prior weights. "
        f"The parameters and ln Z are those of {selection.best_label}."
    )


def _average_nested_variants(
    variants: Variants, selection: ModelSelection, best_draws: Draws
) -> Average | None:
    if not variants.null_values or len(draws_by_label := selection.collect_draws(best_draws)) < 2:
        return None
    largest_label = list(draws_by_label)[-1]
    # A parameter with no null value has no effect once the others are null, so any valid value serves.
    defaults = {
        name: variants.null_values.get(split_name(name)[0], float(np.median(values)))
        for name, values in draws_by_label[largest_label].items()
    }

    def embed(label: str, draws: Draws) -> Draws:
        count = len(next(iter(draws.values())))
        return {name: draws.get(name, np.full(count, value)) for name, value in defaults.items()}

    return Average(
        selection.variants[largest_label].options,
        average_draws(draws_by_label, selection.probabilities, embed),
    )
