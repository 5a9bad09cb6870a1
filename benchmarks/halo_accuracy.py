"""The halo's fits against truths, on mocks that share no code with the plugin.

Usage: halo_accuracy.py [calibration] [large] [stochastic] [shapes]; by default all.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import astroinfer
from astroinfer.api import setup
from astroinfer.inference.convergence import StoppingCriteria
from astroinfer.inference.generic_kernel import assemble_posterior
from astroinfer.inference.mcmc import pseudo_marginal as chains
from astroinfer.inference.target import Target

sys.path.append(str(Path(__file__).resolve().parent.parent / "plugins/halo/tests"))
from halo_reference import CONES, make_broken_power_law, make_power_law, simulate_mock

fit_halo = partial(astroinfer.fit, "halo", fields=CONES, progress=False, seed=1)


def format_result(run, truth):
    moments = {name: (run.draws[name].mean(), run.draws[name].std()) for name in truth}
    descriptions = (
        f"{name} {mean:.4f} ± {sd:.4f} ({(mean - truth[name]) / sd:+.1f} sd)"
        for name, (mean, sd) in moments.items()
    )
    return f"{', '.join(descriptions)}; {run.sampler}{'' if run.converged else ', ' + run.doubt}"


def measure_calibration(fit_count=100):
    """Draw true values from the priors, and report their ranks in the posteriors."""
    rng = np.random.default_rng(0)
    ranges = {"slope_inner": (1.5, 3), "slope_outer": (3.5, 5), "r_break": (15, 35), "q": (0.5, 1.1)}
    priors = {name: f"Uniform{limits}" for name, limits in ranges.items()}
    ranks = []
    for seed in range(fit_count):
        truth = {name: rng.uniform(*limits) for name, limits in ranges.items()}
        stars = simulate_mock(
            rng,
            400,
            make_broken_power_law(*list(truth.values())[:3]),
            truth["q"],
            error=0.1,
            radius_range=(3, 250),
        )
        run = fit_halo(stars, density="broken", priors=priors, ess=200, seed=seed)
        ranks += [[np.mean(run.draws[name] < x) for name, x in truth.items()]] * run.converged
        if seed % 20 == 19:
            print(f"calibration: {len(ranks)} of {seed + 1} fits of 400 stars with 10% errors converged")
            print_coverage(ranges, ranks)


def print_coverage(names, ranks):
    for name, parameter_ranks in zip(names, np.transpose(ranks), strict=True):
        coverage = ", ".join(
            f"{np.mean(np.abs(parameter_ranks - 0.5) < level / 2):.0%} in {level:.0%}"
            for level in (0.68, 0.95)
        )
        print(f"  {name}: {coverage}, KS p = {stats.kstest(parameter_ranks, 'uniform').pvalue:.2f}")


def measure_large_catalogues():
    """10⁵ stars, with exact distances and with errors; and the same with the errors ignored."""
    rng, truth = np.random.default_rng(1), {"slope_inner": 2.5, "slope_outer": 4.2, "r_break": 25, "q": 0.7}
    for error in (0.0, 0.1, (0.02, 0.25)):
        stars = simulate_mock(rng, 100_000, make_broken_power_law(2.5, 4.2, 25), 0.7, error=error)
        run = fit_halo(stars, density="broken")
        print(f"errors {error}: {format_result(run, truth)}; {run.details['selection_integral']}")
        if error:
            print(f"  ignored: {format_result(fit_halo(stars, density='broken', distance_error=0), truth)}")


def measure_stochastic_samplers():
    """Compare both stochastic samplers with quadrature, and the noisy one's bias against sample size."""
    rng, plugins = np.random.default_rng(2), setup.load_registry()
    settings = setup.load_settings(None, options={"fields": CONES})
    posterior, structure = assemble_posterior(
        plugins,
        setup.build_problem(plugins, "halo", [simulate_mock(rng, 256, make_power_law(3.2), 0.7)], settings),
    )
    mode = structure.search(posterior, rng).modes[0]
    steps = np.stack(np.meshgrid(*[np.linspace(-9, 9, 61)] * 2), axis=-1).reshape(-1, 2)
    grid = posterior.evaluate(mode.position + steps @ mode.scale.T)
    weights = np.exp(grid.log_density - np.logaddexp.reduce(grid.log_density))
    mean = weights @ grid.values
    sd = np.sqrt(weights @ (grid.values - mean) ** 2)
    target, goal = Target(posterior, mode), StoppingCriteria(4000, posterior.named)

    def format_errors(result):
        draws = (result.values.reshape(-1, 2) - mean) / sd
        return f"means {draws.mean(axis=0).round(3)} sd, widths {(draws.std(axis=0) - 1).round(3)}"

    print("slope and q of 256 stars, less their values on a grid, at ESS 4,000 (errors 0.016 and 0.011)")
    result = chains.sample_pseudo_marginal(target, goal, rng)
    print(f"  pseudo-marginal: {format_errors(result)}; {result.details}")
    for size in (256, 1024, 4096):
        result = chains.sample_noisy(target, goal, rng, size)
        bias_estimates = np.round([bias["sd"] for bias in result.details["bias"].values()], 3)
        print(
            f"  noisy, {size} draws a step: {format_errors(result)}; its own estimate for the widths "
            f"{bias_estimates}"
        )


def measure_density_laws():
    """Fit each of the other density laws to 5,000 stars."""
    rng = np.random.default_rng(3)

    def rotate_and_tilt(x, y, z):
        yaw, tilt, y = np.radians(30), np.radians(15), 0.9 * y
        x, y = x * np.cos(yaw) - y * np.sin(yaw), x * np.sin(yaw) + y * np.cos(yaw)
        return x * np.cos(tilt) + z * np.sin(tilt), y, z * np.cos(tilt) - x * np.sin(tilt)

    def evaluate_double_law(r):
        return make_broken_power_law(2, 3.2, 14)(r) * np.maximum(r / 35, 1) ** -2

    def evaluate_einasto(r):
        return np.exp(-5.6706 * np.sqrt(r / 20))

    trials = [
        ({"density": "einasto"}, {"n": 2, "r_eff": 20}, evaluate_einasto, None),
        ({"density": "cored"}, {"slope": 4, "r_core": 12}, lambda r: (r**2 + 144) ** -2, None),
        (
            {"density": "double"},
            {"slope_middle": 3.2, "r_break": 14, "r_break_outer": 35},
            evaluate_double_law,
            None,
        ),
        ({"flattening": "varying"}, {"slope": 3, "q_outer": 0.7}, make_power_law(3), None),
        (
            {"triaxial": True, "tilted": True},
            {"p": 0.9, "yaw": 30, "tilt_x": 15, "tilt_y": 0},
            make_power_law(3),
            rotate_and_tilt,
        ),
    ]
    for options, truth, profile, transform in trials:
        run = fit_halo(simulate_mock(rng, 5000, profile, 0.7, transform=transform), **options)
        print(f"{options}: {format_result(run, truth | {'q': 0.7})}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("calibration", "large", "stochastic", "shapes"):
        {
            "calibration": measure_calibration,
            "large": measure_large_catalogues,
            "stochastic": measure_stochastic_samplers,
            "shapes": measure_density_laws,
        }[name]()
