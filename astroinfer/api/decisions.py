"""``astroinfer decide``, and the frequentist risk of a rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from astroinfer.api import setup
from astroinfer.api.planning import as_list, load_converged_run
from astroinfer.design.decisions import EstimateLoss, Loss, compute_expected_losses, evaluate_point_estimates
from astroinfer.design.planning_target import unwrap_circular_draws
from astroinfer.design.simulation_model import SimulationModel
from astroinfer.errors import InputError
from astroinfer.files import PathLike
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.pipeline import rebuild_problem
from astroinfer.runs.run import Run
from astroinfer.runs.summary import format_text_table
from astroinfer.runtime.progress import progress_bar
from astroinfer.runtime.scope import numerical_scope

MAX_TRIALS = 1_000_000


@dataclass(frozen=True, repr=False)
class Decision:
    """The action that minimises the posterior expected loss. All errors are Monte Carlo errors.

    Attributes
    ----------
    action_error
        The error of a point estimate; None if the actions were listed.
    actions
        For each listed action: ``action``, ``expected_loss``, ``error``, and ``chance_best``, the fraction of
        bootstrap resamples in which it is optimal.
    """

    action: Any
    action_error: float | None
    expected_loss: float
    expected_loss_error: float
    loss: str
    actions: Sequence[Mapping[str, Any]] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of the JSON output."""
        return asdict(self)

    def __repr__(self) -> str:
        action = (
            str(self.action) if self.action_error is None else f"{self.action:.10g} ± {self.action_error:.2g}"
        )
        loss_text = f"{self.expected_loss:.4g} ± {self.expected_loss_error:.2g}"
        headline = f"{action} has the least expected {self.loss}: {loss_text}"
        rows = [
            [
                str(row["action"]),
                f"{row['expected_loss']:.4g} ± {row['error']:.2g}",
                f"{row['chance_best']:.0%}",
            ]
            for row in self.actions
        ]
        return (
            f"{headline}\n\n{format_text_table([['action', 'expected loss', 'best in'], *rows])}"
            if rows
            else headline
        )


@numerical_scope()
def decide(
    run: Run | PathLike,
    *,
    loss: str | Loss = "squared",
    about: str | None = None,
    actions: Sequence[Any] | None = None,
    tolerance: float | None = None,
) -> Decision:
    """Find the action that minimises the posterior expected loss.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    loss
        ``squared``, ``absolute`` or ``zero-one``, for an estimate of the parameter `about`. Or your own:
        ``loss(action, draws)`` takes one of the `actions` and the draws by name, and gives a loss for each
        draw.
    about
        The parameter to estimate.
    actions
        The possible actions, of any type that `loss` accepts. For an estimate, by default any number.
    tolerance
        The largest absolute error for which the zero-one loss is 0, in the parameter's unit.

    Returns
    -------
    Decision
    """
    run, loss_label = load_converged_run(run), "loss"
    draws = unwrap_circular_draws(run, run.draws)
    if isinstance(loss, str):
        loss = EstimateLoss.from_name(loss, as_list(about), draws, tolerance)
        tolerance_label = f" beyond ±{loss.tolerance:.2g}" if loss.name == "zero-one" else ""
        loss_label = f"{loss.name} loss in {about}{tolerance_label}"
    if actions is not None and len(actions):
        evaluation = compute_expected_losses(loss, list(actions), draws)
        keys = ("action", "expected_loss", "error", "chance_best")
        rows = zip(evaluation.actions, *(column.tolist() for column in evaluation[1:]), strict=True)
        table, action_error = [dict(zip(keys, row, strict=True)) for row in rows], None
    elif isinstance(loss, EstimateLoss):
        evaluation, table = evaluate_point_estimates(loss, draws), []
        action_error = float(
            np.sqrt(
                evaluation.win_fraction
                @ (np.array(evaluation.actions) - evaluation.win_fraction @ evaluation.actions) ** 2
            )
        )
    else:
        raise InputError("A loss of your own needs the actions to choose among.")
    best_index = int(evaluation.expected.argmin())
    return Decision(
        evaluation.actions[best_index],
        action_error,
        float(evaluation.expected[best_index]),
        float(evaluation.error[best_index]),
        loss_label,
        table,
    )


@numerical_scope()
def risk(
    run: Run | PathLike,
    truth: Mapping[str, float],
    rule: Callable[[Mapping[str, np.ndarray]], Any],
    loss: Callable[[Any, Mapping[str, float]], float | Mapping[str, float]],
    *,
    model: PathLike | None = None,
    trials: int = 400,
    draws: int = 1024,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, dict[str, float]]:
    """Estimate a rule's frequentist risk: its mean loss over data like the run's, simulated from `truth`.

    Parameters
    ----------
    run
        A run, or the path of a run file.
    truth
        Values of the free parameters. Any left out are drawn from their priors in each trial.
    rule
        Takes the posterior draws of one simulated data set, by name, and returns an action.
    loss
        Takes that action and the true values by name. It returns a number, or several by name. Coverage and
        the rate of false alarms are the risks of losses that are 0 or 1.
    model
        The user's model file, if the run used one.
    trials, draws
        The number of simulated data sets, and of posterior draws for each.
    seed
        The random seed.
    progress
        Whether to show a progress bar.

    Returns
    -------
    dict
        For each name, or for ``risk``, the ``value`` and its Monte Carlo ``error``.
    """
    if not (2 <= trials <= MAX_TRIALS and 500 <= draws <= 100_000):
        raise InputError(
            f"The trials must number from 2 to {MAX_TRIALS:,}, and the draws from 500 to 100,000."
        )
    run = load_converged_run(run)
    registry, losses = setup.load_run_registry(run, model), []
    simulation_model = SimulationModel(
        *assemble_posterior(registry, rebuild_problem(registry, run)), size=draws
    )
    rng = np.random.default_rng(setup.resolve_seed(seed))
    with progress_bar(progress) as bar:
        for i in range(trials):
            bar("Simulating", i / trials)
            true_values = simulation_model.draw_truth(truth, rng)
            posterior_draws = simulation_model.initialise_particles(
                simulation_model.simulate_posterior(true_values, rng), rng
            ).draw_values(rng)
            # Transformed jointly, so that the truth and the draws share label order and angle wrapping.
            combined = simulation_model.derive_reported_draws(
                {name: np.append(posterior_draws[name], true_values[name]) for name in posterior_draws}, rng
            )
            action = rule({name: samples[:-1] for name, samples in combined.items()})
            trial_loss = loss(action, {name: float(samples[-1]) for name, samples in combined.items()})
            losses.append(trial_loss if isinstance(trial_loss, Mapping) else {"risk": trial_loss})
    losses_by_name = {
        name: np.array([trial_loss[name] for trial_loss in losses], dtype=float) for name in losses[0]
    }
    return {
        name: {"value": float(samples.mean()), "error": float(samples.std(ddof=1) / np.sqrt(trials))}
        for name, samples in losses_by_name.items()
    }
