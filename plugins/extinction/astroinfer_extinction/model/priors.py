"""The parameters of each profile, with their default priors."""

import math
from collections.abc import Sequence

import numpy as np

from astroinfer.sdk import Draws, InputError, Parameter, Problem
from astroinfer_extinction.model.magnitude_limit import MODE_COUNT
from astroinfer_extinction.model.profiles import Profile, count_knots, count_trends, stack_vector_draws
from astroinfer_extinction.model.stars import MODULUS_PER_LOG_DISTANCE, Stars, count_inner_edges

POSITIVE = (0.0, math.inf)
TOTAL_EBV_PRIOR = (-1.2, 1.5)  # mean and standard deviation of ln total reddening
NUISANCE_PREFIXES = (
    "dust",
    "dust_trend",
    "beyond",
    "step_ratio",
    "step_depth",
    "step_distance",
    "crowding",
    "luminosity",
    "outlier_centre",
    "outlier_width",
)
_STEP_NAMES = ("step_distance", "step_ratio", "step_depth")

PARAMETER_DESCRIPTIONS = (
    ("e_max", "mag", f"LogNormal{TOTAL_EBV_PRIOR}; saturating: the limit"),
    (
        "ebv_far",
        "mag",
        f"LogNormal{TOTAL_EBV_PRIOR}; monotone: the steps, and the diffuse dust but for the last cells",
    ),
    ("alpha", "kpc", "LogNormal(-0.5, 1.8); saturating: E = e_max (1 - exp(-s / alpha))"),
    ("sigma_e", "mag", "LogNormal(-3.5, 1.2); the stars' true scatter, or for clouds the foreground's"),
    ("sigma_ratio", "", "LogNormal(-2.3, 1); monotone: more scatter, as a fraction of the profile"),
    ("dust_trend[i]", "", "Normal(0, 1); monotone: the modes of a smooth ln dE/ds"),
    ("dust[0]", "", "Normal(-1, 2); monotone: ln of the foreground over the other diffuse dust"),
    ("dust[i]", "", "Normal(0, 0.3); monotone: ln of a factor on each cell's smooth dust"),
    ("beyond[i]", "", "Normal(0, up to 2); monotone: the same for the last few cells"),
    ("step_distance[i]", "pc", "LogUniform over the stars' range; monotone: the middle of a sharp step"),
    ("step_ratio[i]", "", "LogNormal(-0.5, 2); monotone: its reddening over that of the diffuse dust"),
    ("step_depth[i]", "", "LogNormal(-3.5, 1.5); monotone: its depth in ln distance"),
    ("ebv_0", "mag", "LogNormal(-3, 1.5); clouds: the foreground"),
    ("cloud_distance[i]", "pc", "LogUniform over the stars' range; numbered outwards"),
    ("cloud_ebv[i]", "mag", "LogNormal(-1.6, 1.2); the step"),
    ("cloud_sigma[i]", "mag", "LogNormal(-3, 1.2); the scatter that the cloud adds, in quadrature"),
    (
        "cloud_separation",
        "",
        "fixed at 1.5 times the stars' fractional distance error: the minimum separation",
    ),
    ("outlier_fraction", "", "Beta(1, 19), below 0.5"),
    ("outlier_centre, outlier_width", "mag", "about the data's median and spread; a Student t"),
    ("crowding[i]", "", "Normal(0, 2); ln of the stars in each magnitude of modulus, at knots"),
    ("luminosity[i]", "", "Normal(0, 1); with a magnitude limit: the uncertainty of the fraction seen"),
    ("zero_point", "mag", "absent unless given a prior: an error that all the reddenings share"),
    ("ebv_at[DISTANCE]", "mag", "derived: the profile at round distances"),
    ("ebv_true, distance_true, p_outlier", "mag, pc", "for each star"),
)


def get_slot_count(problem: Problem) -> int:
    """Return the number of clouds or steps of `problem`.

    ``auto`` remains only where no count is selected, as in a simulation: it means one cloud, and one step
    if that has a prior.
    """
    options = problem.options
    count = {"clouds": options["clouds"], "monotone": options["steps"]}.get(options["profile"])
    if count == "auto":
        return int(
            options["profile"] == "clouds" or any(problem.has_prior(f"{name}[0]") for name in _STEP_NAMES)
        )
    return int(count or 0)


def declare_parameters(problem: Problem) -> list[Parameter]:
    """Declare the parameters of one sightline.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.

    Returns
    -------
    list[Parameter]
        Derived, profile, outlier and crowding parameters, with their default priors.
    """
    stars, edges = Stars.from_columns(problem.data.columns), np.array(problem.options["edges"])
    profile_name = problem.options["profile"]
    total_ebv = _make_positive_parameter("e_max", f"LogNormal{TOTAL_EBV_PRIOR}", "mag", r"$E_{\max}$")
    scatter = _make_positive_parameter("sigma_e", "LogNormal(-3.5, 1.2)", "mag", r"$\sigma_E$")
    near, far = np.clip(stars.get_reliable_range(), edges[0], edges[-1])
    near, far = (near, far) if far > 1.05 * near else edges[[len(edges) // 8, -1 - len(edges) // 8]]
    distance_prior, count = f"LogUniform({near:.4g}, {far:.4g})", get_slot_count(problem)
    if profile_name == "saturating":
        profile_parameters = [
            _make_positive_parameter("alpha", "LogNormal(-0.5, 1.8)", "kpc", r"$\alpha$"),
            total_ebv,
            scatter,
        ]
    elif profile_name == "monotone":
        total_ebv = _make_positive_parameter(
            "ebv_far", f"LogNormal{TOTAL_EBV_PRIOR}", "mag", r"$E_{\rm far}$"
        )
        profile_parameters = [
            total_ebv,
            scatter,
            _make_positive_parameter("sigma_ratio", "LogNormal(-2.3, 1)", "", "scatter / $E$"),
        ]
        profile_parameters += _declare_dust_parameters(edges, has_trend=problem.options["steps"] is not None)
        step_priors = (distance_prior, "LogNormal(-0.5, 2)", "LogNormal(-3.5, 1.5)")
        for name, prior, unit in zip(_STEP_NAMES, step_priors, ("pc", "", ""), strict=True):
            profile_parameters += [
                _make_positive_parameter(f"{name}[{i}]", prior, unit, "") for i in range(count)
            ]
    else:
        profile_parameters = [
            _make_positive_parameter(f"cloud_{kind}[{i}]", prior, unit, f"{label}$_{i}$")
            for i in range(count)
            for kind, prior, unit, label in (
                ("distance", distance_prior, "pc", "$s$"),
                ("ebv", "LogNormal(-1.6, 1.2)", "mag", r"$\Delta E$"),
                ("sigma", "LogNormal(-3, 1.2)", "mag", r"$\sigma$"),
            )
        ]
        profile_parameters += [
            _make_positive_parameter("ebv_0", "LogNormal(-3, 1.5)", "mag", r"$E_{\rm fore}$"),
            scatter,
        ]
        if count > 1 or problem.has_prior("cloud_separation"):
            # Steps closer than the stars' distance resolution count as one cloud.
            distance_resolution = (
                np.median(stars.estimate_modulus(0.5) - stars.estimate_modulus(-0.5))
                / MODULUS_PER_LOG_DISTANCE
            )
            min_separation = np.clip(1.5 * distance_resolution, 0.02, min(0.4, (far / near) ** (1 / 8) - 1))
            profile_parameters.append(
                _make_positive_parameter("cloud_separation", round(float(min_separation), 2), "", "")
            )
    centre, width = estimate_outlier_shape(stars)
    return [
        *(Parameter(label, None, "mag") for label in get_reference_distances(edges)),
        *profile_parameters,
        *(
            [Parameter("zero_point", "Normal(0, 0.03)", "mag", "zero point")]
            * problem.has_prior("zero_point")
        ),
        Parameter("outlier_fraction", "Beta(1, 19)", label="outliers", bounds=(0.0, 0.5)),
        Parameter("outlier_centre", f"Normal({centre:.2f}, {2 * width:.2f})", "mag"),
        _make_positive_parameter(
            "outlier_width", f"LogNormal({np.log(1.5 * width):.2f}, 0.5, low={width:.2f})", "mag", ""
        ),
        *(Parameter(f"crowding[{i}]", "Normal(0, 2)") for i in range(count_knots(edges))),
        *(
            Parameter(f"luminosity[{i}]", "Normal(0, 1)")
            for i in range(MODE_COUNT)
            if "magnitude" in problem.data.columns
        ),
    ]


def estimate_outlier_shape(stars: Stars) -> tuple[float, float]:
    """Return the median of the reddenings of `stars`, and the least width of an outlier's, in mag."""
    low, centre, high = np.quantile(stars.ebv, [0.1, 0.5, 0.9])
    return float(centre), float(max(0.25, high - low, 3 * np.median(stars.ebv_error)))


def _declare_dust_parameters(edges: np.ndarray, has_trend: bool) -> list[Parameter]:
    """Declare the diffuse dust of ``monotone``. The last cells have few stars, and wider priors."""
    inner_count = count_inner_edges(len(edges))
    outer_sds = np.geomspace(2, 0.3, len(edges) - inner_count, endpoint=False)[::-1]
    return [
        Parameter("dust[0]", "Normal(-1, 2)"),
        *(Parameter(f"dust[{i}]", "Normal(0, 0.3)") for i in range(1, inner_count)),
        *(Parameter(f"beyond[{i}]", f"Normal(0, {sd:.1f})") for i, sd in enumerate(outer_sds)),
        *(Parameter(f"dust_trend[{i}]", "Normal(0, 1)") for i in range(count_trends(edges)) if has_trend),
    ]


def declare_map_parameters(problem: Problem) -> list[Parameter]:
    """Declare ``sharing``, the one parameter of a map, which must be monotone and have default priors."""
    if problem.options["profile"] != "monotone" or problem.priors:
        raise InputError(
            "A map has monotone profiles with the default priors. Omit profile and priors, or omit nside."
        )
    return [Parameter("sharing")]


def _make_positive_parameter(name: str, prior: str | float, unit: str, label: str) -> Parameter:
    """Return a parameter that is bounded below by zero."""
    return Parameter(name, prior, unit, label, POSITIVE)


def get_reference_distances(edges: np.ndarray) -> dict[str, float]:
    """Select the round distances at which the profile is reported.

    Parameters
    ----------
    edges
        Cell edges in pc, increasing, shape (cells + 1,).

    Returns
    -------
    dict[str, float]
        Distances in pc, by derived parameter name.
    """
    for mantissas in ((1, 2, 5), (1, 1.5, 2, 3, 5, 7), np.arange(1, 10, 0.5)):
        round_distances = np.outer(10.0 ** np.arange(7), mantissas).ravel()
        if len(inside := round_distances[(round_distances > edges[1]) & (round_distances < edges[-2])]) >= 4:
            break
    return {f"ebv_at[{distance:g}pc]": float(distance) for distance in inside}


def derive_parameters(
    problem: Problem, parameters: Sequence[Parameter], draws: Draws
) -> dict[str, np.ndarray]:
    """Evaluate the profile at the reference distances, and number exchangeable steps by distance.

    Parameters
    ----------
    problem
        The data, options and prior overrides of the fit.
    parameters
        The resolved parameters, with their priors.
    draws
        Posterior draws by parameter name.

    Returns
    -------
    dict[str, np.ndarray]
        Derived and relabelled draws by name, with the shape of `draws`.
    """
    edges, shape = np.array(problem.options["edges"]), np.shape(draws["sigma_e"])
    flat_draws, derived = {name: np.ravel(values) for name, values in draws.items()}, {}
    if distances := get_reference_distances(edges):
        profile = Profile(problem.options["profile"], "parallax" in problem.data.columns)
        curves = profile.compute_curves(flat_draws, edges, np.array(list(distances.values())))
        derived = dict(zip(distances, curves.T, strict=True))
    if _count_exchangeable_steps(parameters) > 1:
        steps = stack_vector_draws(
            {name: x for name, x in flat_draws.items() if name.startswith(_STEP_NAMES)}
        )
        order = np.argsort(steps["step_distance"])
        for name, values in steps.items():
            derived |= {f"{name}[{i}]": x for i, x in enumerate(np.take_along_axis(values, order, axis=1).T)}
    return {name: values.reshape(shape) for name, values in derived.items()}


def _count_exchangeable_steps(parameters: Sequence[Parameter]) -> int:
    """Return the number of steps if they all have the same priors, and otherwise 0."""
    priors = [[p.prior for p in parameters if p.name.startswith(name)] for name in _STEP_NAMES]
    return len(priors[0]) if all(len(set(group)) == 1 for group in priors) else 0


def sample_cloud_distances(
    parameters: Sequence[Parameter], rng: np.random.Generator, sample_count: int
) -> tuple[np.ndarray, float]:
    """Sample ordered and separated cloud distances from their priors, by rejection.

    Parameters
    ----------
    parameters
        The resolved parameters, with their priors.
    rng
        Random number generator.
    sample_count
        Number of proposals.

    Returns
    -------
    distances : ndarray
        Accepted distances in pc, shape (draws, clouds).
    probability : float
        Prior probability that the ordering and separation constraint holds.
    """
    clouds = [parameter for parameter in parameters if parameter.name.startswith("cloud_distance[")]
    min_separation = next(
        (parameter.prior for parameter in parameters if parameter.name == "cloud_separation"), 0.0
    )
    if not isinstance(min_separation, float):
        raise InputError("cloud_separation takes a number, such as 0.1, and not a distribution.")
    levels = np.linspace(0, 1, 256)
    quantile_tables = {
        parameter.prior: parameter.prior.quantile(levels.clip(1e-5, 1 - 1e-5))
        for parameter in clouds
        if parameter.free
    }
    distances = np.transpose(
        [
            np.interp(rng.uniform(size=sample_count), levels, quantile_tables[parameter.prior])
            if parameter.free
            else np.full(sample_count, parameter.prior)
            for parameter in clouds
        ]
    )
    is_exchangeable = all(parameter.prior == clouds[0].prior for parameter in clouds)
    distances = np.sort(distances, axis=1) if is_exchangeable else distances
    distances = distances[(distances[:, 1:] >= distances[:, :-1] * (1 + min_separation)).all(axis=1)]
    if len(distances) < 1e-3 * sample_count:
        raise InputError(
            f"Cloud distances must increase with the index by at least {min_separation:.0%}, which these "
            "priors rarely satisfy. Give cloud_distance[0] the nearest prior, or add --prior "
            "cloud_separation=0."
        )
    return distances, len(distances) / sample_count / (math.factorial(len(clouds)) if is_exchangeable else 1)


def compute_log_order_normaliser(parameters: Sequence[Parameter]) -> float:
    """Compute the term in ln Z for the ordering of the clouds, or for the labellings of the steps.

    Parameters
    ----------
    parameters
        The resolved parameters, with their priors.

    Returns
    -------
    float
        Minus the log prior probability that the clouds are ordered and separated; or ln N! for N steps.
    """
    if sum(parameter.name.startswith("cloud_distance[") for parameter in parameters) < 2:
        return math.lgamma(1 + _count_exchangeable_steps(parameters))
    return -math.log(sample_cloud_distances(parameters, np.random.default_rng(0), 100_000)[1])
