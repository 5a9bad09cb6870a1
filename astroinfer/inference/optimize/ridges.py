"""Detecting parameters of which the data constrain only a combination."""

import numpy as np

from astroinfer.model.modes import Mode
from astroinfer.model.posterior import Posterior

_MIN_PRIOR_FRACTION = 0.5  # a marginal width, in coordinates whose priors have widths of 1 to 2
_MIN_ELONGATION = 30.0  # the marginal width over the conditional one
_MAX_TERMS = 6


def describe_ridge(posterior: Posterior, mode: Mode) -> str:
    """Describe a ridge of the likelihood through `mode`, along which only the priors limit the parameters.

    Parameters
    ----------
    posterior
        The posterior, with d coordinates.
    mode
        Its highest maximum, with a scale of shape (d, d).

    Returns
    -------
    str
        A clause that names the parameters and the constrained combination; empty if there is no ridge.
    """
    inverse = np.linalg.inv(mode.scale)
    precision, widths = inverse.T @ inverse, np.linalg.norm(mode.scale, axis=1)
    conditional_widths = precision.diagonal() ** -0.5
    indices = np.flatnonzero(widths > _MIN_ELONGATION * conditional_widths)
    if len(indices) < 2 or widths[indices].max() < _MIN_PRIOR_FRACTION:
        return ""
    names = [posterior.space.coordinates[index] for index in indices]
    scales = conditional_widths[indices]
    eigenvalues, eigenvectors = np.linalg.eigh(precision[np.ix_(indices, indices)] * np.outer(scales, scales))
    subject = f"{', '.join(names[: min(len(names) - 1, _MAX_TERMS)])} and {names[-1]}"
    if len(indices) > _MAX_TERMS or eigenvalues[-2] > _MIN_ELONGATION**-2:
        return f"the data constrain only combinations of {subject}, which lie on a ridge"
    steps = np.vstack([np.zeros(posterior.size), np.eye(posterior.size)[indices] * scales[:, None]])
    values = posterior.named(posterior.evaluate(mode.position + steps).values)
    coefficients = eigenvectors[:, -1] / [
        values[name][i + 1] - values[name][0] for i, name in enumerate(names)
    ]
    combination = names[0]
    for name, coefficient in zip(names[1:], coefficients[1:] / coefficients[0], strict=True):
        magnitude = f"{abs(coefficient):.2g} "
        combination += f" {'+' if coefficient > 0 else '−'} {magnitude * (magnitude != '1 ')}{name}"
    return (
        f"the data do not separate {subject}: they lie on a ridge, and near its peak only "
        f"{combination} is constrained"
    )
