"""A broken power law by vectorised NumPy and emcee, as one would write it for a paper.

Usage: halo_emcee.py stripe82|cones FILE. It starts at the optimum, and stops at 1,000 effective draws.
"""

import json
import sys
import time

import astropy.units as u
import emcee
import numpy as np
from astropy.coordinates import Galactocentric, SkyCoord
from scipy.optimize import minimize

survey, path = sys.argv[1:]
frame = Galactocentric(galcen_distance=(8 if survey == "stripe82" else 8.122) * u.kpc)


def build_gauss_legendre(low, high, node_count):
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return low + (high - low) * (nodes + 1) / 2, weights * (high - low) / 2


def compute_squared_coordinates(sky, distance):
    x, y, z = SkyCoord(sky.icrs.ra, sky.icrs.dec, distance * u.kpc).transform_to(frame).cartesian.xyz.value
    return np.array([x**2 + y**2, z**2]).reshape(2, -1)


def build_volume_rule(sky, areas, near, far, node_count):
    log_distances, weights = build_gauss_legendre(np.log(near), np.log(far), node_count)
    return compute_squared_coordinates(sky[:, None], np.exp(log_distances)), np.outer(
        areas, weights * np.exp(3 * log_distances)
    ).ravel()


def build_cone_rule(centre, radius, far, completeness):
    cosines, weights = build_gauss_legendre(np.cos(np.radians(radius)), 1, 8)
    azimuths = np.tile(np.arange(16) * np.pi / 8, 8) * u.rad
    sky = centre.directional_offset_by(azimuths, np.repeat(np.arccos(cosines), 16) * u.rad)
    return build_volume_rule(
        sky, np.repeat(weights, 16) * completeness, 5, far, 200
    )  # with 100, r_break is 0.5 sd out


if survey == "stripe82":
    ra, dec, distance = np.loadtxt(path, usecols=(1, 2, 4)).T
    is_selected = ((ra + 50) % 360 < 109) & (np.abs(dec) < 1.25) & (distance > 5) & (distance < 110)
    ra, dec, distance = ra[is_selected], dec[is_selected], distance[is_selected]
    (lon, lon_weights) = build_gauss_legendre(-50, 59, 32)
    (lat, lat_weights) = build_gauss_legendre(-1.25, 1.25, 2)
    sky = SkyCoord(np.repeat(lon, 2), np.tile(lat, 32), unit="deg")
    nodes, weights = build_volume_rule(
        sky, np.outer(lon_weights, lat_weights * np.cos(np.radians(lat))).ravel(), 5, 110, 200
    )
    low, high, start = [0, 0, np.log(6.12)], [10, 10, np.log(116)], [2.5, 4, 3]
else:
    ra, dec, distance = np.loadtxt(path, delimiter=",", skiprows=1).T
    north = build_cone_rule(SkyCoord(0, 90, unit="deg", frame="galactic").icrs, 50, 60, 1)
    cone_rules = zip(north, build_cone_rule(SkyCoord(350, -5, unit="deg"), 30, 40, 0.6), strict=True)
    nodes, weights = (np.concatenate(arrays, axis=-1) for arrays in cone_rules)
    low, high, start = [0, 0, np.log(5), 0.2], [10, 10, np.log(67), 2], [2.2, 4, 3, 0.9]
stars = compute_squared_coordinates(SkyCoord(ra, dec, unit="deg"), distance)
spherical_log_radii = [np.log(arrays.sum(axis=0)) / 2 for arrays in (stars, nodes)]
call_count = 0


def log_posterior(theta):
    global call_count
    call_count += 1
    if np.any(theta < low) or np.any(theta > high):
        return -np.inf
    inner, outer, log_break, *q = theta
    log_radii = (
        [np.log(squares[0] + squares[1] / q[0] ** 2) / 2 for squares in (stars, nodes)]
        if q
        else spherical_log_radii
    )
    star_log_densities, node_log_densities = (
        -inner * s - (outer - inner) * np.maximum(s - log_break, 0) for s in log_radii
    )
    return star_log_densities.sum() - len(star_log_densities) * np.log(np.exp(node_log_densities) @ weights)


start_time = time.process_time()
optimum = minimize(lambda theta: -log_posterior(theta), start, method="Nelder-Mead").x
sampler = emcee.EnsembleSampler(32, len(optimum), log_posterior)
sampler.random_state = np.random.RandomState(1).get_state()
state, ess = optimum + np.random.default_rng(1).normal(size=(32, len(optimum))) / np.sqrt(len(ra)), 0
while ess < 1000:
    state = sampler.run_mcmc(state, 200 if ess else 800)
    chain = sampler.get_chain(discard=150)
    ess = chain[..., 0].size / emcee.autocorr.integrated_time(chain, tol=0).max()
draws = chain.reshape(-1, len(optimum)).T.copy()
draws[2] = np.exp(draws[2])
medians = dict(zip(("slope_inner", "slope_outer", "r_break", "q"), np.median(draws, axis=1), strict=False))
print(
    json.dumps(
        {"medians": medians, "ess": ess, "ms_a_call": 1000 * (time.process_time() - start_time) / call_count}
    )
)
