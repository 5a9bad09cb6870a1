"""Fitting a Student t mixture to clustered points."""

import numpy as np

from astroinfer.inference.student_t_mixture import StudentTMixture

_EM_ITERATIONS = 4
_MAX_FIT_POINTS = 6000


def fit_mixture(
    points: np.ndarray,
    labels: np.ndarray,
    resolution: np.ndarray,
    background: StudentTMixture | None,
    rng: np.random.Generator,
) -> StudentTMixture:
    """Fit a mixture with a few components for each cluster of points.

    Parameters
    ----------
    points
        Shape (n, d).
    labels
        Cluster label of each point, or a negative value for none; shape (n,).
    resolution
        The inverse of the length over which the density may vary, for each point and coordinate, shape
        (n, d); 0 if unknown. A cluster that spans more such lengths gets more components.
    background
        Initial mixture for points outside the clusters; by default one component with their moments.
    rng
        Source of random numbers.

    Returns
    -------
    StudentTMixture
        The mixture after expectation-maximisation.
    """
    indices = rng.permutation(len(points))[:_MAX_FIT_POINTS]
    points, labels, resolution, d = points[indices], labels[indices], resolution[indices], points.shape[1]
    is_unique = np.zeros(len(points), dtype=bool)  # duplicates from resampling add no information
    is_unique[np.unique(points @ rng.normal(size=d), return_index=True)[1]] = True
    weighted_mixtures, is_unassigned = [], labels < 0
    for label in np.unique(labels[~is_unassigned]):
        if np.sum(is_unique & (labels == label)) < 2 * d + 6:
            is_unassigned |= labels == label
        else:
            mask = is_unique & (labels == label)
            weighted_mixtures += _split_cluster(points[mask], resolution[mask], np.mean(labels == label), rng)
    if background:
        weighted_mixtures.append((max(is_unassigned.mean(), 0.01), background))
    elif not weighted_mixtures or is_unassigned.any():
        remaining_points = points[is_unassigned] if np.sum(is_unique & is_unassigned) > 4 * d + 6 else points
        weighted_mixtures.append(
            (
                max(is_unassigned.mean(), 0.01),
                StudentTMixture.from_component(*compute_moments(remaining_points)),
            )
        )
    mixture = StudentTMixture.from_mixtures(weighted_mixtures)
    for _ in range(_EM_ITERATIONS):
        mixture = mixture.run_em_step(points)
    return mixture


def compute_moments(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the sample mean and a regularised, non-singular covariance.

    Parameters
    ----------
    points
        Shape (n, d).

    Returns
    -------
    mean, covariance
        Shapes (d,) and (d, d).
    """
    deviations = points - points.mean(axis=0)
    covariance = deviations.T @ deviations / len(points)
    return points.mean(axis=0), covariance + np.diag(1e-7 * covariance.diagonal() + 1e-24)


def _split_cluster(
    points: np.ndarray, resolution: np.ndarray, weight: float, rng: np.random.Generator
) -> list[tuple[float, StudentTMixture]]:
    """Initialise one cluster's components by assigning its points to the nearest of a few random seeds."""
    (n, d), (centre, covariance) = points.shape, compute_moments(points)
    widths = (resolution * (points - centre)).std(axis=0)
    component_count = int(np.clip(n // (40 + 5 * d + d * d), 1, 4 + widths.sum() * 2))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (points - centre).T).T
    features = np.hstack([whitened, resolution * (points - centre)])
    seeds = features[rng.choice(n, component_count, replace=False)]
    nearest = ((seeds**2).sum(axis=1) - 2 * features @ seeds.T).argmin(axis=1)
    weighted_mixtures = []
    for members in (points[nearest == c] for c in np.unique(nearest)):
        mean, member_covariance = compute_moments(members)
        weighted_mixtures.append(
            (
                weight * len(members) / n,
                StudentTMixture.from_component(
                    mean, member_covariance + covariance * (d / (len(members) + d)) ** 2 / component_count
                ),
            )
        )
    return weighted_mixtures
