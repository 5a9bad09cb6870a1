"""A cluster's likelihood: a mixture of single members, binaries, blue stragglers and field stars.

A star's mass is marginalised along the isochrone, segment by segment. The members' luminosity function is
matched to the table's, so that a magnitude limit or incompleteness cannot imitate a turn-off. Stars of
similar magnitude have correlated model errors, so each term is multiplied by its ``likelihood_weight``.

All but the replicates take NumPy or JAX arrays, so that only the fit itself needs a compiled program.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Params
from astroinfer_isochrone.model.cluster_sequence import (
    MASS_RATIO_WEIGHTS,
    SEGMENT_COUNT,
    Segments,
    build_segments,
)
from astroinfer_isochrone.model.interpolation import get_namespace

OUTLIER_FRACTION, OUTLIER_SD = 0.05, 0.8
"""The fraction and scatter (mag) of outlying members, such as triples and giants with bright companions."""
PARALLAX_DOF, FIELD_DOF = 5, 5
_REPLICATE_WIDTH = 0.25  # mag; a star's replicates lie about this near it
_MAX_FUSED_TERMS = 12
_SEQUENCE_COST = 20_000  # of building the segments, in evaluations of one density


def get_photometric_power(channel_count: int) -> int:
    """Return the exponent of the members' Student t density. It is an integer, which avoids logarithms."""
    return (channel_count + 1) // 2 + 3


def compute_student_normalisation(dimension: Any, dof: Any) -> Any:
    """Return the log density of a standard Student t distribution at its centre."""
    from scipy.special import gammaln

    return gammaln((dof + dimension) / 2) - gammaln(dof / 2) - dimension / 2 * np.log(dof * math.pi)


@dataclass(frozen=True)
class ClusterStarDistribution:
    """The distribution of each star's channels and, last, its parallax. ``seen`` masks missing values."""

    params: Params
    data: Data

    def log_prob(self, value: Any) -> Any:
        """Return each star's log density times its likelihood weight, shape (stars,)."""
        segments = build_segments(self.params, self.data)
        densities = self.compute_joint_densities(
            segments, value, *self.compute_segment_densities(segments, value)
        )
        return self.data["likelihood_weight"] * get_namespace(densities).log(densities.sum(axis=1) + 1e-300)

    def compute_joint_densities(self, segments: Segments, value: Any, kernels: Any, norm: Any) -> Any:
        """Return the joint density of `value` and each class of `mixture_weights`; shape (stars, 4).

        `kernels` and `norm` are from `compute_segment_densities`.
        """
        xp, data, is_observed = get_namespace(kernels), self.data, self.data["seen"]
        binary = self.params["binary_fraction"] * sum(MASS_RATIO_WEIGHTS)
        photometric_density = xp.where(
            is_observed[:, :-1].any(axis=1)[:, None],
            norm[:, None] * (kernels @ segments.weights),
            xp.asarray([1 - binary, binary, 1.0]),
        )
        centre, variance = self.parallax
        parallax_density = (1 + (value[:, -1] - centre) ** 2 / (variance * PARALLAX_DOF)) ** (
            -(PARALLAX_DOF + 1) // 2
        )
        parallax_density *= math.exp(compute_student_normalisation(1, PARALLAX_DOF)) / xp.sqrt(variance)
        residual = (value - data["field_centre"]) * is_observed
        chi2 = (residual[:, :, None] * data["field_precision"] * residual[:, None]).sum(axis=(1, 2))
        field_density = xp.exp(
            data["field_norm"] - (FIELD_DOF + is_observed.sum(axis=1)) / 2 * xp.log1p(chi2 / FIELD_DOF)
        )
        member_density = photometric_density * xp.where(is_observed[:, -1] > 0, parallax_density, 1)[:, None]
        return xp.concatenate([member_density, field_density[:, None]], axis=1) * self.mixture_weights

    def compute_segment_densities(self, segments: Segments, value: Any) -> tuple[Any, Any]:
        """Compute the Student t density of each star about each segment.

        The scale matrix is that of the errors, plus one term along the segment, one in the modulus and one in
        the reddening.

        Returns
        -------
        kernels, normalisation
            Shapes (stars, segments) and (stars,). The density is their product.
        """
        xp, is_observed = get_namespace(segments.midpoint), self.data["seen"][:, :-1]
        y, weight, (midpoint, half_length) = value[:, :-1].T, (is_observed / self.variances).T, segments[:2]
        # The Sherman-Morrison formula removes the reddening's term, then the modulus's, then the segment's.
        is_magnitude, reddening = self.data["is_magnitude"], self.get_reddening_spread(segments)
        reddening_shrinkage = 1 + reddening**2 @ weight
        along_reddening = weight * reddening[:, None] / xp.sqrt(reddening_shrinkage)
        along_modulus = weight * is_magnitude[:, None] - along_reddening * (is_magnitude @ along_reddening)
        (reddening_residual, reddening_slope), (modulus_residual, modulus_slope) = (
            ((vector * y).sum(axis=0)[:, None] - _contract(vector, midpoint), _contract(vector, half_length))
            for vector in (along_reddening, along_modulus)
        )
        power = get_photometric_power(len(is_magnitude))
        dof, stacked = 2 * power - is_observed.sum(axis=1), xp.concatenate([weight, weight * y])
        chi2 = (dof + (weight * y**2).sum(axis=0))[:, None] - reddening_residual**2
        chi2 += _contract(stacked, xp.concatenate([midpoint**2, -2 * midpoint]))
        information = _contract(stacked, xp.concatenate([-midpoint * half_length, half_length]))
        information -= reddening_residual * reddening_slope
        precision, total = 1 + _contract(weight, half_length**2) - reddening_slope**2, 0.0
        for fraction, extra_variance in ((1 - OUTLIER_FRACTION, 0), (OUTLIER_FRACTION, OUTLIER_SD**2)):
            shrinkage = 1 + (self.common_variance + extra_variance) * (is_magnitude @ along_modulus)[:, None]
            variance = (self.common_variance + extra_variance) / shrinkage
            a, b = (
                precision - variance * modulus_slope**2,
                information - variance * modulus_residual * modulus_slope,
            )
            ratio = dof[:, None] / (a * (chi2 - variance * modulus_residual**2) - b**2)
            total += (
                fraction / xp.sqrt(shrinkage) * xp.sqrt(a) * ratio * _raise_to_power(a * ratio, power - 1)
            )
        log_determinant = (is_observed * xp.log(self.variances)).sum(axis=1) + xp.log(reddening_shrinkage)
        return total, xp.exp(self.data["member_norm"] - log_determinant / 2)

    def draw_segments(
        self, segments: Segments, kernels: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw `count` segments for each star as a member, given its `kernels`; shape (count, stars)."""
        totals = (kernels * (segments.weights @ self.mixture_weights[:3]) + 1e-300).cumsum(axis=1)
        return (totals[:, :-1] < rng.random((count, len(totals), 1)) * totals[:, -1:]).sum(axis=2)

    def sample(self, key: Any) -> Any:
        """Draw replicates of the table's stars, each near its own magnitude."""
        import jax
        import jax.numpy as jnp

        data, segments, keys = self.data, build_segments(self.params, self.data), jax.random.split(key, 9)
        is_observed, observed, count = data["seen"], data["measurements"], len(data["is_magnitude"])
        residuals = (observed[:, :-1] @ data["reference"])[:, None] - data["reference"] @ segments.midpoint
        logits = (
            jnp.log(segments.weights @ self.mixture_weights[:3] + 1e-300)
            - (residuals / _REPLICATE_WIDTH) ** 2 / 2 * (is_observed[:, :-1] @ data["reference"])[:, None]
        )
        segment_index = jax.random.categorical(keys[0], logits)
        segment_offset, common_offset, reddening_offset = jax.random.normal(keys[1], (3, len(observed), 1))
        is_outlier = jax.random.uniform(keys[8], common_offset.shape) < OUTLIER_FRACTION
        noise = (
            jnp.sqrt(self.variances) * jax.random.normal(keys[2], (len(observed), count))
            + segment_offset * segments.half_length.T[segment_index]
            + common_offset
            * jnp.sqrt(self.common_variance + is_outlier * OUTLIER_SD**2)
            * data["is_magnitude"]
            + reddening_offset * self.get_reddening_spread(segments)
        )
        dof = 2 * get_photometric_power(count) - is_observed[:, :-1].sum(axis=1, keepdims=True)
        channels = segments.midpoint.T[segment_index] + noise * jnp.sqrt(
            dof / jax.random.chisquare(keys[3], dof)
        )
        centre, variance = self.parallax
        parallax = centre + jnp.sqrt(variance) * jax.random.t(keys[4], PARALLAX_DOF, variance.shape)
        spread = jnp.sqrt(FIELD_DOF / jax.random.chisquare(keys[5], FIELD_DOF, (len(observed), 1)))
        field = data["field_centre"] + spread * (
            jax.random.normal(keys[6], observed.shape) @ data["field_cholesky"].T
        )
        is_field = jax.random.uniform(keys[7], (len(observed), 1)) < self.mixture_weights[3]
        return jnp.where(
            is_observed > 0, jnp.where(is_field, field, jnp.column_stack([channels, parallax])), jnp.nan
        )

    def get_reddening_spread(self, segments: Segments) -> Any:
        """Return the change in each channel for one standard deviation of the members' reddening."""
        return segments.reddening * self.params["ebv"] * self.params.get("differential_reddening", 0.0)

    @property
    def mixture_weights(self) -> Any:
        """The mixture weights of single members, binaries, stragglers and field stars."""
        field, straggler = self.params["field_fraction"], self.params["straggler_fraction"]
        weights = [(1 - field) * (1 - straggler)] * 2 + [(1 - field) * straggler, field]
        return get_namespace(field, straggler).asarray(weights)

    @property
    def variances(self) -> Any:
        return self.data["variances"] + self.data["floors"] * (
            self.data["min_scatter"] ** 2 + self.params["scatter"] ** 2
        )

    @property
    def common_variance(self) -> Any:
        """The variance common to a star's bands, from its luminosity error and the cluster's depth."""
        return (
            self.params["spread"] ** 2
            + (5 / math.log(10) * self.params["size"] / self.params["distance"]) ** 2
        )

    @property
    def parallax(self) -> tuple[Any, Any]:
        """The mean and the variances of the members' measured parallaxes, in mas and mas²."""
        true_parallax = 1000 / self.params["distance"]
        depth = true_parallax * self.params["size"] / self.params["distance"]
        return true_parallax + self.params["parallax_zero"], self.data["parallax_variance"] + depth**2


@dataclass(frozen=True)
class ClusterOutcome:
    """The likelihood's outcome. `width` is the number of densities evaluated for each star."""

    def __call__(self, params: Params, data: Data) -> ClusterStarDistribution:
        return ClusterStarDistribution(params, data)

    def width(self, data: Data) -> int:
        return SEGMENT_COUNT + _SEQUENCE_COST // len(data["seen"])


def _contract(by_star: Any, by_segment: Any) -> Any:
    """Sum products over the channels. For a few, XLA fuses the terms into one loop."""
    if get_namespace(by_star, by_segment) is np or len(by_star) > _MAX_FUSED_TERMS:
        return by_star.T @ by_segment
    import jax

    # The derivative uses matrix products, since XLA would repeat the fused loop for each of the terms.
    fused = jax.custom_jvp(lambda a, b: sum(a[j][:, None] * b[j] for j in range(len(a))))
    fused.defjvp(lambda x, dx: (x[0].T @ x[1], dx[0].T @ x[1] + x[0].T @ dx[1]))
    return fused(by_star, by_segment)


def _raise_to_power(x: Any, power: int) -> Any:
    """Multiply by repeated squaring, which NumPy does not do for an integer `power`."""
    result = x if power < 2 else _raise_to_power(x * x, power // 2)
    return result * x if power > 1 and power % 2 else result
