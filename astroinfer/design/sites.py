"""Observatories."""

import re
from typing import Any, NamedTuple

from astroinfer.errors import InputError, create_unknown_name_error


class Site(NamedTuple):
    """An observatory's location: latitude (north) and longitude (east) in degrees, and height in metres."""

    name: str
    latitude: float
    longitude: float
    height: float = 0.0


# To 0.01°, which is a kilometre: an observatory's telescopes share one entry.
_SITES = {
    Site("Apache Point", 32.78, -105.82, 2798): "apo",
    Site("Calar Alto", 37.22, -2.55, 2168): "caha carmenes",
    Site("Cerro Pachon", -30.24, -70.74, 2750): "geminisouth soar rubin",
    Site("Cerro Tololo", -30.17, -70.81, 2215): "ctio chiron",
    Site("Haleakala", 20.71, -156.26, 3048): "",
    Site("Hanle", 32.78, 78.96, 4500): "iao",
    Site("Haute-Provence", 43.93, 5.71, 650): "ohp sophie",
    Site("Kitt Peak", 31.96, -111.60, 2120): "kpno wiyn neid",
    Site("La Palma", 28.76, -17.88, 2327): "roquedelosmuchachos orm tng harpsn",
    Site("La Silla", -29.26, -70.73, 2347): "harps coralie",
    Site("Las Campanas", -29.00, -70.70, 2282): "magellan",
    Site("Lick", 37.34, -121.64, 1290): "apf",
    Site("Lowell Discovery", 34.74, -111.42, 2337): "ldt dct expres",
    Site("Maunakea", 19.83, -155.47, 4160): "keck subaru cfht gemininorth",
    Site("McDonald", 30.67, -104.02, 2075): "het",
    Site("Mount Graham", 32.70, -109.87, 2902): "lbt",
    Site("Mount Hopkins", 31.69, -110.88, 2608): "mmt whipple flwo",
    Site("Mount John", -43.99, 170.47, 1029): "otehiwai",
    Site("Palomar", 33.36, -116.86, 1706): "",
    Site("Paranal", -24.63, -70.40, 2669): "vlt espresso",
    Site("Siding Spring", -31.27, 149.06, 1149): "aat sso",
    Site("Sutherland", -32.38, 20.81, 1798): "saao salt",
    Site("Xinglong", 40.39, 117.58, 950): "lamost",
}


def find_site(specification: Any) -> Site:
    """Look up or parse an observatory site.

    Parameters
    ----------
    specification
        A site or telescope name, ignoring case and spacing, or ``LAT,LON,HEIGHT`` in degrees and metres.

    Returns
    -------
    Site
        The site.
    """
    text = (
        ",".join(map(str, specification)) if isinstance(specification, list | tuple) else str(specification)
    )
    if "," not in text:
        for site, aliases in _SITES.items():
            if _normalise_name(text) in (_normalise_name(site.name), *aliases.split()):
                return site
        raise InputError(
            f"{create_unknown_name_error('site', text, [site.name for site in _SITES])} Or give "
            "LAT,LON,HEIGHT."
        )
    try:
        site = Site(text, *map(float, text.replace("−", "-").split(",")))
        if abs(site.latitude) <= 90 and -180 <= site.longitude <= 360 and -500 <= site.height <= 20_000:
            return site
    except TypeError, ValueError:
        pass
    raise InputError(
        f"--site is '{text}', but must be a name or LAT,LON,HEIGHT in degrees (east positive) and metres, "
        "such as 19.83,-155.47,4160."
    )


def _normalise_name(name: str) -> str:
    return re.sub(r"[^a-z]|observatory", "", name.lower().replace("ó", "o"))
