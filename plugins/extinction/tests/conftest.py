import numpy as np
import pytest


@pytest.fixture(scope="session")
def simulate_sightline():
    """Simulate, without the plugin, a table of stars about 700 pc away and their true reddenings."""

    def simulate(profile, star_count, seed, modulus_error=0.43, ebv_error=0.05, outlier_fraction=0.0):
        rng = np.random.default_rng(seed)
        modulus = rng.normal(9.3, 1.1, star_count)
        true_ebv = profile(10 ** (modulus / 5 + 1)) + rng.normal(0, 0.03, star_count)
        is_outlier = np.arange(star_count) < outlier_fraction * star_count
        return {
            "distmod": rng.normal(modulus, modulus_error),
            "distmod_error": np.full(star_count, modulus_error),
            "ebv": np.where(is_outlier, rng.uniform(0.7, 1.5, star_count), rng.normal(true_ebv, ebv_error)),
            "ebv_error": np.full(star_count, ebv_error),
        }, true_ebv

    return simulate
