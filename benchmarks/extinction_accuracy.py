"""Calibration of the extinction plugin on simulated sightlines, fields and photometry.

Usage: extinction_accuracy.py [NAME[=COUNT] ...], with the names priors, clouds, shrinkage, map, photometry,
limit, sharp and average; by default all, in about an hour. The last three calibrate the default fit on COUNT
truths, 100 by default. Only `priors` uses the plugin's own simulator.
"""

import sys
from functools import partial

import numpy as np
from scipy import stats

import astroinfer

FIT_COUNT = 30
MODULUS_ERROR = 0.2 * 5 / np.log(10)  # a distance error of 20%, in magnitudes


def fit_extinction(data, **settings):
    return astroinfer.fit("extinction", data, progress=False, **{"ess": 200, "seed": 1, **settings})


def simulate_sightline(
    profile, star_count, rng, modulus_error=MODULUS_ERROR, ebv_error=0.05, scatter=0.03, outlier_fraction=0.0
):
    """Return a table of stars about 700 pc away, and their true reddenings."""
    modulus = rng.normal(9.3, 1.1, star_count)
    true_values = profile(10 ** (modulus / 5 + 1)) + rng.normal(0, scatter, star_count)
    ebv = np.where(
        rng.uniform(size=star_count) < outlier_fraction,
        rng.uniform(-0.2, 1.5, star_count),
        rng.normal(true_values, ebv_error),
    )
    table = {
        "distmod": rng.normal(modulus, modulus_error),
        "distmod_error": np.full(star_count, modulus_error),
    }
    return table | {"ebv": ebv, "ebv_error": np.full(star_count, ebv_error)}, true_values


def simulate_field(pixel_count, star_count, rng):
    """Return stars in neighbouring pixels of nside 64, behind a patchy dust sheet, and the true map."""
    from astropy_healpix import healpix_to_lonlat

    def compute_true_ebv(lon, lat, distances_pc):
        sheet = 0.25 * np.exp(0.4 * np.sin(lon / 2) + 0.3 * np.cos(lat / 2))
        return 0.1 * -np.expm1(-distances_pc / 700) + sheet * (
            distances_pc > 600 * np.exp(0.1 * np.sin(lat / 3))
        )

    index = np.repeat(20480 + np.arange(pixel_count), star_count)
    lon, lat = (angle.deg for angle in healpix_to_lonlat(index, 64, order="nested"))
    return simulate_sightline(lambda distances_pc: compute_true_ebv(lon, lat, distances_pc), len(index), rng)[
        0
    ] | {"l": lon, "b": lat}, compute_true_ebv


def print_rank_statistics(name, ranks):
    coverage = [np.mean(np.abs(np.array(ranks) - 0.5) < level / 2) for level in (0.68, 0.95)]
    p_value = stats.kstest(ranks, "uniform").pvalue
    print(f"  {name:18} 68%: {coverage[0]:.0%}  95%: {coverage[1]:.0%}  uniform ranks: p = {p_value:.2f}")


def compute_coverage(run, name, true_values):
    return np.mean(
        (run.objects.columns[f"{name}_q16"] < true_values)
        & (true_values < run.objects.columns[f"{name}_q84"])
    )


def measure_prior_calibration():
    """Truths from the priors, 150 stars and distance errors of 20%, correlated with the reddenings'."""
    template = simulate_sightline(np.zeros_like, 150, np.random.default_rng(0))[0] | {
        "correlation": np.full(150, 0.4)
    }
    common_priors = {"outlier_centre": 0.3, "outlier_width": 0.5}
    for options in ({"profile": "saturating"}, {"clouds": 1}, {"profile": "monotone", "steps": 1}):
        options["edges"] = np.geomspace(100, 4000, 33).tolist()
        priors = common_priors | ({"cloud_distance": "LogUniform(200, 2000)"} if "clouds" in options else {})
        priors |= {"step_distance": "LogUniform(200, 2000)"} if "steps" in options else {}
        ranks = {}
        star_coverage = []
        seeds = range(100 if options.get("profile") == "saturating" else FIT_COUNT)
        for seed in seeds:
            truth = astroinfer.simulate("extinction", template, options=options, priors=priors, seed=seed)
            table = {name: truth.columns[name] for name in template}
            if not (run := fit_extinction(table, options=options, priors=priors, budget=0.2)).converged:
                continue
            for name, draws in run.draws.items():
                if np.ptp(draws) and not name.startswith(("dust", "beyond", "crowding", "step")):
                    ranks.setdefault(name, []).append(np.mean(draws < truth.parameters[name]))
            star_coverage.append(
                [compute_coverage(run, name, truth.columns[name]) for name in ("ebv_true", "distance_true")]
            )
        print(f"{run.options['profile']}: {len(star_coverage)} of {len(seeds)} converged")
        for name, values in ranks.items():
            print_rank_statistics(name, values)
        print(
            "  stars' 68% intervals: reddening {:.1%}, distance {:.1%}".format(
                *np.mean(star_coverage, axis=0)
            )
        )


def measure_cloud_recovery():
    """One cloud, 5% outliers and distance errors of 20%, with the default priors and cells."""
    ranks, relative_errors = [], []
    for seed in range(FIT_COUNT):
        rng = np.random.default_rng(seed)
        true_distance = rng.uniform(400, 1100)
        run = fit_extinction(
            simulate_sightline(
                lambda distances_pc, true_distance=true_distance: (
                    0.05 + 0.25 * (distances_pc > true_distance)
                ),
                200,
                rng,
                outlier_fraction=0.05,
            )[0],
            clouds=1,
        )
        ranks.append(np.mean(run.draws["cloud_distance[0]"] < true_distance))
        relative_errors.append(np.median(run.draws["cloud_distance[0]"]) / true_distance - 1)
    print(f"one cloud: bias {np.mean(relative_errors):+.1%}, scatter {np.std(relative_errors):.1%}")
    print_rank_statistics("cloud_distance", ranks)


def measure_shrinkage():
    """With exact distances, the error should fall from σ to (σ⁻² + sigma_e⁻²)^−½."""
    rng = np.random.default_rng(0)
    for error in (0.03, 0.06, 0.12):
        table, true_values = simulate_sightline(
            lambda distances_pc: 0.6 * -np.expm1(-distances_pc / 800), 2000, rng, 0.01, error
        )
        estimates = fit_extinction(table, profile="saturating").objects.columns["ebv_true_median"]
        expected_rms = (error**-2 + 0.03**-2) ** -0.5
        print(
            f"error {error}: rms {np.sqrt(np.mean((estimates - true_values) ** 2)):.4f}, theory "
            f"{expected_rms:.4f}"
        )


def measure_map_accuracy():
    for star_count in (30, 300):
        table, compute_true_ebv = simulate_field(36, star_count, np.random.default_rng(0))
        for sharing in (0, None):
            sky_map = astroinfer.SkyMap.read(fit_extinction(table, nside=64, sharing=sharing, ess=1000))
            distances_pc = np.geomspace(250, 2000, 24)
            lon, lat = sky_map.sightlines["l"], sky_map.sightlines["b"]
            percentiles = sky_map.query_gal(
                lon, lat, distances_pc[:, None] / 1000, "percentile", [2.5, 16, 50, 84, 97.5]
            )
            residuals = percentiles - compute_true_ebv(lon, lat, distances_pc[:, None])[..., None]
            coverage = [np.mean((residuals[..., i] < 0) & (residuals[..., -1 - i] > 0)) for i in (1, 0)]
            print(
                f"{star_count} stars a pixel, {'alone' if sharing == 0 else 'sharing'}: rms "
                f"{np.sqrt(np.mean(residuals[..., 2] ** 2)):.4f}, 68%: {coverage[0]:.0%}, 95%: "
                f"{coverage[1]:.0%}"
            )


def measure_photometry_accuracy():
    """Fit six bands and a parallax, with and without a spectrum, under three interim priors."""
    rng, star_count, reference_distances = np.random.default_rng(0), 400, np.array([200, 300, 500, 700, 1000])

    def compute_true_ebv(distances_pc):
        return 0.01 + 0.05 * distances_pc / 1000 + 0.2 * (distances_pc > 400)

    distances_pc = 10 ** (rng.normal(8.4, 1.0, star_count) / 5 + 1)
    bands = dict.fromkeys(("gaia_g", "gaia_bp", "gaia_rp", "2mass_j", "2mass_h", "2mass_ks"), (10, 0.02))
    print("truth".ljust(40), compute_true_ebv(reference_distances).round(3))
    for spectroscopy in ({"teff": (5000, 80), "logg": (4, 0.1), "feh": (0, 0.1)}, {}):
        template = {
            "l": 80.0,
            "b": 10.0,
            "distance_true": distances_pc,
            "ebv_true": compute_true_ebv(distances_pc) * rng.lognormal(0, 0.1, star_count),
        }
        for name, (value, error) in (bands | spectroscopy | {"parallax": (1, 0.05)}).items():
            template |= {name: value, f"{name}_error": error}
        template = {
            name: np.broadcast_to(column, star_count).astype(float) for name, column in template.items()
        }
        table = astroinfer.simulate("isochrone", template, seed=1).columns
        table = {name: column for name, column in table.items() if not name.endswith("_true")}
        for prior in (None, "Uniform(0, 2)", "Normal(0.5, 0.02)"):
            isochrone_run = astroinfer.fit(
                "isochrone", table, priors={"ebv": prior} if prior else {}, seed=1, progress=False
            )
            band = fit_extinction(isochrone_run).details["profile"]
            low, median, high = (
                np.interp(reference_distances, band["distance"], band[q]) for q in ("q16", "median", "q84")
            )
            label = f"{'spectrum' if spectroscopy else 'bands only'}, {prior or 'default'}"
            print(label.ljust(40), median.round(3), "±", ((high - low) / 2).round(3))


def observe_with_parallaxes(distances_pc, true_ebv, rng, parallax_error=0.04, ebv_error=0.04):
    """Return a table of parallaxes and reddenings with Gaussian errors."""
    return {
        "parallax": rng.normal(1000 / distances_pc, parallax_error),
        "parallax_error": np.full(len(true_ebv), parallax_error),
        "ebv": rng.normal(true_ebv, ebv_error),
        "ebv_error": np.full(len(true_ebv), ebv_error),
    }


def simulate_limited_sightline(rng, star_count=1000):
    """Return stars brighter than about G = 16 behind smooth, patchy dust, and the true profile."""
    slope, scale, contrast = rng.uniform(2e-4, 5e-4), np.exp(rng.uniform(7.6, 10)), rng.uniform(0.12, 0.28)

    def compute_true_ebv(distances_pc):
        return slope * scale * -np.expm1(-distances_pc / scale)

    count = 100 * star_count
    distances_pc = rng.gamma(3, rng.uniform(700, 1500), count)
    ebv = compute_true_ebv(distances_pc) * rng.normal(1, contrast, count)
    is_giant = rng.uniform(size=count) < rng.uniform(0.03, 0.2)
    absolute = np.where(is_giant, rng.normal(0.8, 0.6, count), rng.normal(4.8, 1.6, count))
    magnitude = absolute + 5 * np.log10(distances_pc / 10) + 2.7 * ebv
    rows = np.flatnonzero(magnitude + rng.choice([0, 0.15]) * rng.logistic(size=count) < 16)[:star_count]
    table = observe_with_parallaxes(distances_pc[rows], ebv[rows], rng, 0.03)
    return table | {"phot_g_mean_mag": magnitude[rows]}, compute_true_ebv, distances_pc[rows]


def fit_briefly(table, seed):
    """Fit the default model with 400 draws, which locate a 68% interval to about a tenth of its width."""
    return fit_extinction(table, ess=100, budget=1e-6, seed=seed)


def compute_band_scores(run, distances_pc, true_ebv):
    """Return the errors of the band's median, over the 68% interval's extent on the truth's side."""
    band = run.details["profile"]
    low, median, high = (np.interp(distances_pc, band["distance"], band[q]) for q in ("q16", "median", "q84"))
    return (median - true_ebv) / np.where(true_ebv < median, median - low, high - median)


def run_limit_trial(rng, seed):
    """At the distances that have 25%, 50%, 75%, 90% and 97% of the stars in front."""
    table, compute_true_ebv, distances_pc = simulate_limited_sightline(rng)
    distances_pc = np.quantile(distances_pc, [0.25, 0.5, 0.75, 0.9, 0.97])
    run = fit_briefly(table, seed)
    return compute_band_scores(run, distances_pc, compute_true_ebv(distances_pc)), run.details["settled"]


def run_sharp_trial(rng, seed):
    """At 0.6, 0.9, 1.1 and 1.5 times the cloud's distance, and at 1,300 pc; half have no diffuse dust."""
    cloud_distance, step, slope = (
        rng.uniform(350, 750),
        rng.uniform(0.1, 0.4),
        seed % 2 * rng.uniform(2e-5, 1e-4),
    )
    foreground = rng.uniform(0.01, 0.04)

    def compute_true_ebv(distances_pc):
        return foreground + slope * distances_pc + step * (distances_pc > cloud_distance)

    distances_pc = 1500 * rng.uniform(size=3000) ** 0.5
    run = fit_briefly(
        observe_with_parallaxes(distances_pc, rng.normal(compute_true_ebv(distances_pc), 0.03), rng), seed
    )
    distances_pc = np.append(cloud_distance * np.array([0.6, 0.9, 1.1, 1.5]), 1300)
    return compute_band_scores(run, distances_pc, compute_true_ebv(distances_pc)), run.details["settled"]


def run_average_trial(rng, seed):
    """The mean of the 20 central pixels at 250 pc, 800 pc and 1,100 pc; then single positions at 800 pc."""
    origin, cloud_distance = np.array([rng.uniform(0, 350), rng.uniform(-20, 20)]), rng.uniform(350, 600)
    centres, widths, heights = (
        origin + rng.uniform(0, 4.5, (3, 2)),
        rng.uniform(0.9, 2, 3),
        rng.uniform(0.05, 0.25, 3),
    )
    slope = rng.uniform(2e-5, 1e-4)

    def compute_true_ebv(lon, lat, distances_pc):
        squares = np.subtract.outer(lon, centres[:, 0]) ** 2 + np.subtract.outer(lat, centres[:, 1]) ** 2
        return slope * distances_pc + np.exp(-squares / widths**2 / 2) @ heights * (
            distances_pc > cloud_distance
        )

    (lon, lat), distances_pc = (
        (origin + rng.uniform(0, 4.5, (2000, 2))).T,
        1300 * rng.uniform(size=2000) ** 0.5,
    )
    table = observe_with_parallaxes(
        distances_pc, rng.normal(compute_true_ebv(lon, lat, distances_pc), 0.02), rng
    )
    run = fit_extinction(table | {"l": lon, "b": lat}, nside=64, ess=1000, seed=seed)
    sky_map, distances_pc = astroinfer.SkyMap.read(run), np.array([[250], [800], [1100]])
    positions = np.array([sky_map.sightlines["l"], sky_map.sightlines["b"]])
    central = positions[:, np.argsort(((positions.T - origin - 2.25) ** 2).sum(axis=1))[:20]]
    points = (origin + rng.uniform(0.3, 4.2, (2, 2))).T
    draws = np.vstack(
        [
            sky_map.query_gal(*central, distances_pc / 1000, "samples").mean(axis=1),
            sky_map.query_gal(*points, 0.8, "samples"),
        ]
    )
    true_ebv = np.append(
        compute_true_ebv(*central, distances_pc).mean(axis=1), compute_true_ebv(*points, 800)
    )
    low, median, high = np.quantile(draws, [0.1587, 0.5, 0.8413], axis=1)
    return (median - true_ebv) / np.where(true_ebv < median, median - low, high - median), {
        "converged": run.converged
    }


def measure_calibration(run_trial, count=100):
    """Print each trial's scores, and then the coverage of each column and of all."""
    print(run_trial.__doc__)
    scores = []
    for seed in range(count):
        trial_scores, remarks = run_trial(np.random.default_rng([seed, 1]), seed)
        print(f"  {seed:3} {trial_scores.round(2).tolist()} {remarks}", flush=True)
        scores.append(trial_scores)
    is_covered = np.abs(scores) < 1
    print(f"68% intervals cover {is_covered.mean():.1%}: {is_covered.mean(axis=0).round(2)}")
    print(f"mean error {np.mean(scores, axis=0).round(2)} σ")


if __name__ == "__main__":
    BENCHMARKS = {
        "priors": measure_prior_calibration,
        "clouds": measure_cloud_recovery,
        "shrinkage": measure_shrinkage,
        "map": measure_map_accuracy,
        "photometry": measure_photometry_accuracy,
        "limit": partial(measure_calibration, run_limit_trial),
        "sharp": partial(measure_calibration, run_sharp_trial),
        "average": partial(measure_calibration, run_average_trial),
    }
    for argument in sys.argv[1:] or BENCHMARKS:
        benchmark_name, *counts = argument.split("=")
        BENCHMARKS[benchmark_name](*map(int, counts))
