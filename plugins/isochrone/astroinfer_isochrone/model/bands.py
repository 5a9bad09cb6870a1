"""Photometric bands and their names in catalogues and model files."""

from typing import NamedTuple


class Band(NamedTuple):
    """A passband.

    Attributes
    ----------
    mist
        Its name in MIST's tables.
    microns
        Its approximate wavelength, for plots.
    floor
        The model error in this band, for a star like the Sun, as a multiple of the option ``floor``.
    """

    mist: str
    microns: float
    floor: float
    aliases: tuple[str, ...] = ()


_CATALOGUE_ALIASES = {
    "sdss": ("psfMag_{}", "modelMag_{}"),
    "ps1": ("{}MeanPSFMag", "{}PSFMag"),
}


def _list_2mass_aliases(*letters: str) -> tuple[str, ...]:
    forms = ("{1}_{0}", "{1}_{0}mag", "{1}_{0}_m", "{0}_{1}", "{0}mag_{1}", "{0}_m_{1}")
    return tuple(
        form.format(letter, survey) for survey in ("2mass", "tmass") for letter in letters for form in forms
    )


def _make_survey_bands(
    prefix: str, mist: str, other_prefixes: tuple[str, ...], **bands: tuple[float, float]
) -> dict[str, Band]:
    def list_aliases(letter: str) -> tuple[str, ...]:
        forms = ("{0}_{1}", "{0}_{1}mag", "{1}_{0}", "{1}mag_{0}")
        qualified = tuple(form.format(name, letter) for name in (prefix, *other_prefixes) for form in forms)
        return (*qualified[1:], *(form.format(letter) for form in _CATALOGUE_ALIASES[prefix]))

    return {
        f"{prefix}_{letter}": Band(f"{mist}_{letter}", *numbers, list_aliases(letter))
        for letter, numbers in bands.items()
    }


BANDS = {
    "gaia_g": Band(
        "Gaia_G_EDR3",
        0.62,
        1,
        ("phot_g_mean_mag", "gaia_g_edr3", "gaia_gmag", "gaiamag", "gmag_gaia", "g_gaia"),
    ),
    "gaia_bp": Band(
        "Gaia_BP_EDR3",
        0.51,
        1,
        ("phot_bp_mean_mag", "gaia_bp_edr3", "bpmag", "g_bp", "bp", "bpmag_gaia", "bp_gaia", "gaia_bpmag"),
    ),
    "gaia_rp": Band(
        "Gaia_RP_EDR3",
        0.78,
        1,
        ("phot_rp_mean_mag", "gaia_rp_edr3", "rpmag", "rp", "rpmag_gaia", "rp_gaia", "gaia_rpmag"),
    ),
    "gaia_dr2_g": Band("Gaia_G_DR2Rev", 0.62, 1, ("gaia_g_dr2rev",)),
    "gaia_dr2_bp": Band("Gaia_BP_DR2Rev", 0.51, 1, ("gaia_bp_dr2rev",)),
    "gaia_dr2_rp": Band("Gaia_RP_DR2Rev", 0.78, 1, ("gaia_rp_dr2rev",)),
    "2mass_j": Band("2MASS_J", 1.24, 1, ("jmag", "j_m", "j", *_list_2mass_aliases("j"))),
    "2mass_h": Band("2MASS_H", 1.66, 1, ("hmag", "h_m", "h", *_list_2mass_aliases("h"))),
    "2mass_ks": Band(
        "2MASS_Ks", 2.16, 1, ("ksmag", "kmag", "ks_m", "k_m", "ks", "k", *_list_2mass_aliases("ks", "k"))
    ),
    "bessell_u": Band("Bessell_U", 0.36, 3, ("johnson_u",)),
    "bessell_b": Band("Bessell_B", 0.44, 1.5, ("johnson_b", "bmag")),
    "bessell_v": Band("Bessell_V", 0.55, 1, ("johnson_v", "vmag")),
    "bessell_r": Band("Bessell_R", 0.65, 1, ("cousins_r", "rcmag")),
    "bessell_i": Band("Bessell_I", 0.80, 1, ("cousins_i", "icmag")),
    "tycho_b": Band("Tycho_B", 0.42, 1.5, ("btmag", "bt_mag", "bt")),
    "tycho_v": Band("Tycho_V", 0.53, 1, ("vtmag", "vt_mag", "vt")),
    **_make_survey_bands(
        "sdss", "SDSS", (), u=(0.36, 3), g=(0.47, 1.5), r=(0.62, 1), i=(0.75, 1), z=(0.89, 1)
    ),
    **_make_survey_bands(
        "ps1", "PS", ("ps",), g=(0.48, 1.5), r=(0.62, 1), i=(0.75, 1), z=(0.87, 1), y=(0.96, 1)
    ),
    **{
        f"wise_w{i}": Band(f"WISE_W{i}", microns, floor, (f"w{i}mpro", f"w{i}mag", f"w{i}"))
        for i, (microns, floor) in enumerate(((3.4, 1), (4.6, 1.5), (12, 1.5), (22, 2)), 1)
    },
}
COLOURS = {
    "bp_rp": ("gaia_bp", "gaia_rp"),
    "bp_g": ("gaia_bp", "gaia_g"),
    "g_rp": ("gaia_g", "gaia_rp"),
    "b_v": ("bessell_b", "bessell_v"),
    "v_i": ("bessell_v", "bessell_i"),
    "u_b": ("bessell_u", "bessell_b"),
    "j_ks": ("2mass_j", "2mass_ks"),
    "dr2_bp_rp": ("gaia_dr2_bp", "gaia_dr2_rp"),
    "dr2_bp_g": ("gaia_dr2_bp", "gaia_dr2_g"),
    "dr2_g_rp": ("gaia_dr2_g", "gaia_dr2_rp"),
}
SPECTROSCOPIC_CHANNELS = ("teff", "logg", "feh")
R_V = 3.1
