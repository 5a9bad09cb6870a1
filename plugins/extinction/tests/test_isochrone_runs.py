from dataclasses import replace

import numpy as np
import pytest

from astroinfer.sdk import Dataset, InputError, Objects, Run
from astroinfer_extinction.isochrone_runs import FLAT_EBV_PRIOR, build_dataset


def make_isochrone_run(ebv, ebv_sd):
    """Return a run in the isochrone plugin's layout, of three stars whose draws scatter about `ebv`."""
    rng = np.random.default_rng(0)
    distances_pc, draws = rng.lognormal(np.log(500), 0.02, (3, 2000)), rng.normal(ebv, ebv_sd, (3, 2000))
    table = {"ebv_median": np.median(draws, axis=1), "flag": np.array(["", "grid_edge|poor_fit", ""])}
    objects = Objects(
        table, {"distance": distances_pc, "ebv": draws, "log_prior_distance": -np.log(distances_pc)}
    )
    return Run(
        "isochrone", Dataset({"2mass_ks": np.arange(3.0)}), {}, {}, {}, {}, "", 1, 1000, objects=objects
    )


def test_narrow_interim_prior_is_replaced_and_poor_fits_are_excluded():
    def refit(run, priors):
        assert priors == {"ebv": FLAT_EBV_PRIOR, "distance": None}
        return make_isochrone_run(0.1, 0.04)

    initial_run = make_isochrone_run(0.5, 0.01)
    columns = build_dataset([initial_run], refit).columns
    np.testing.assert_allclose(columns["ebv"], [0.1, np.nan, 0.1], atol=0.004)
    np.testing.assert_allclose(columns["ebv_error"], [0.04, np.nan, 0.04], atol=0.003)
    np.testing.assert_allclose(columns["distmod"], [8.495, np.nan, 8.495], atol=0.005)
    assert columns["magnitude"].tolist() == [0, 1, 2] and columns["band_ratio"][0] < 0.5
    with pytest.raises(InputError, match="count twice"):
        build_dataset([initial_run, initial_run], refit)
    with pytest.raises(InputError, match="is a fit of rv"):
        build_dataset([replace(initial_run, model="rv")], refit)
