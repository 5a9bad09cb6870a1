"""Search for the posterior's modes. Clouds and steps are added in turn, where a regression puts them."""

import numpy as np

from astroinfer.sdk import BlockDensity, InputError, Mode, Problem, search_block_modes
from astroinfer_extinction.model.priors import get_slot_count
from astroinfer_extinction.model.stars import Stars, estimate_profile, modulus_to_pc, pc_to_x

_MAX_SCANNED_STARS, _SCAN_POINT_COUNT = 30_000, 96


def find_modes(problem: Problem, density: BlockDensity, start: dict[str, float] | None = None) -> list[Mode]:
    """Find the modes of non-negligible mass.

    Parameters
    ----------
    problem, density
        The sightline, and its posterior.
    start
        The best mode of the model with one cloud or step fewer, by parameter name.

    Returns
    -------
    list[Mode]
        Laplace approximations, by decreasing mass.
    """
    stars, count = Stars.from_columns(problem.data.columns), get_slot_count(problem)
    stars = stars[:: -(-len(stars) // _MAX_SCANNED_STARS)]
    is_monotone = problem.options["profile"] != "clouds"
    priors = {parameter.name: parameter.prior for parameter in density.posterior.parameters}
    starts = [start or _estimate_initial_values(stars)]
    for index in range(count - 1 if start else 0, count):
        starts = _add_step(
            stars, starts[0], index, None if is_monotone else priors.get("cloud_separation", 0.0)
        )
    if problem.has_prior("cloud_distance[0]") or problem.has_prior("step_distance[0]"):  # start at its median
        starts.append({name: value for name, value in starts[0].items() if "distance" not in name})
    if not (modes := search_block_modes(density, starts, 1 if is_monotone else 2)):
        raise InputError("The likelihood is zero at every initial point. Check the priors and the edges.")
    return modes


def _estimate_initial_values(stars: Stars) -> dict[str, float]:
    """Estimate the parameters of every law without clouds or steps, from medians of the data."""
    moduli = stars.estimate_modulus()
    near, middle, far = estimate_profile(stars, np.quantile(moduli, [0, 0.5, 0.95])) + 0.01
    scatter = float(np.median(np.abs(stars.ebv - estimate_profile(stars, moduli)))) + 0.003
    values = {"sigma_e": scatter, "ebv_far": far, "ebv_0": middle, "e_max": 1.2 * far}
    values["alpha"] = modulus_to_pc(np.median(moduli)) / 1000 / -np.log1p(-middle / (1.2 * far))
    return values | {"dust[0]": np.log(near / 2 / (far - near / 2))}


def _add_step(
    stars: Stars, values: dict[str, float], index: int, separation: float | None
) -> list[dict[str, float]]:
    """Return `values` with a further cloud, or step if `separation` is None, at each peak of a regression."""
    is_monotone, moduli = separation is None, stars.estimate_modulus()
    prefix = "step" if is_monotone else "cloud"
    trend, variance = estimate_profile(stars, moduli), stars.ebv_error**2 + values["sigma_e"] ** 2
    limit = 4 * np.sqrt(variance) + np.ptp(trend) * 0.7
    ebv = trend + np.clip(stars.ebv - trend, -limit, limit)
    weights = 1 / (variance + (values.get("sigma_ratio", 0) * trend) ** 2)
    levels = np.linspace(0.02, 0.98, _SCAN_POINT_COUNT)
    trials = modulus_to_pc(
        0.7 * np.quantile(moduli, levels) + 0.3 * np.linspace(*np.quantile(moduli, [0.01, 0.98]), len(levels))
    )
    known = [values[f"{prefix}_distance[{i}]"] for i in range(index)]
    step_x = pc_to_x(np.append(known, trials), stars.parallax)
    steps = (1 + np.tanh(0.85 * (stars.x - step_x[:, None]) / stars.x_error)) / 2
    knots = np.quantile(moduli, np.linspace(0, 1, 9 if is_monotone else 1))
    ramps = np.clip((moduli - knots[:-1, None]) / (np.diff(knots)[:, None] + 1e-9), 0, 1)
    basis, steps = (
        np.vstack([ramps * (np.ptp(trend) / 12 + 1e-3), np.ones(len(stars)), steps[:index]]),
        steps[index:],
    )
    overlaps = (basis * weights) @ np.vstack([steps, ebv]).T
    solution = np.linalg.solve((basis * weights) @ basis.T + np.eye(len(basis)), overlaps)
    precision = steps**2 @ weights - (overlaps * solution).sum(axis=0)[:-1] + 10
    amplitudes = (steps @ (weights * ebv) - solution[:, -1] @ overlaps[:, :-1]) / precision
    scores = amplitudes * np.sqrt(precision)
    if separation is not None:
        gaps = np.abs(np.log(trials / np.array(known)[:, None])).min(axis=0, initial=np.inf)
        scores[gaps < 0.02 + separation] -= 1e3
    starts, min_score = [], max(2.5, 0.7 * scores.max()) if is_monotone else -1e2
    for _ in range(2 if is_monotone else 4):
        if scores[best := int(scores.argmax())] < min_score and starts:
            break
        amplitude, start = max(amplitudes[best], precision[best] ** -0.5), dict(values)
        if is_monotone:
            ratios = np.array([values[f"step_ratio[{i}]"] for i in range(index)])
            step_ebv = np.append(values["ebv_far"] * ratios / (1 + ratios.sum()), amplitude)
            diffuse = max(values["ebv_far"] - step_ebv.sum(), 0.1 * values["ebv_far"])
            start |= {f"step_ratio[{i}]": ratio for i, ratio in enumerate(step_ebv / diffuse)}
            start[f"step_distance[{index}]"] = trials[best]
        else:
            fitted = np.maximum(solution[:, -1] - amplitude * solution[:, best], 0.01)
            clouds = sorted(zip([*known, trials[best]], [*fitted[1:], amplitude], strict=True))
            for i, (distance, step) in enumerate(clouds):
                start |= {
                    f"cloud_distance[{i}]": distance,
                    f"cloud_ebv[{i}]": step,
                    f"cloud_sigma[{i}]": 0.2 * step,
                }
            start["ebv_0"] = fitted[0]
        starts.append(start)
        scores[max(best - 10, 0) : best + 11] = -np.inf
    return starts
