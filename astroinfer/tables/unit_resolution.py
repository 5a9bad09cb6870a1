"""Choose each column's unit: the file's, the user's, or the role's where no evidence contradicts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from astropy import units as u

from astroinfer.errors import InputError
from astroinfer.tables.matching import ColumnSpec
from astroinfer.tables.units import format_unit

_MIN_ROWS = 3  # for the range of the values to be evidence of their unit


@dataclass
class UnitResolver:
    """The units of one input.

    Attributes
    ----------
    declared_units, user_units
        By role: from the file, and from the option ``--unit``.
    notes
        Appended to.
    assumed_units
        The roles for which `resolve_scale` assumed the role's own unit.
    """

    source: str
    declared_units: Mapping[str, u.UnitBase]
    user_units: Mapping[str, u.UnitBase]
    notes: list[str]
    assumed_units: list[str] = field(default_factory=list)

    def get_stated_unit(self, spec: ColumnSpec) -> u.UnitBase | None:
        """Return the column's declared or given unit. An error column falls back on its value's."""
        names = (spec.role.name, spec.parent.name) if spec.parent else (spec.role.name,)
        stated = (units.get(name) for name in names for units in (self.declared_units, self.user_units))
        return next((unit for unit in stated if unit is not None), None)

    def resolve_scale(self, spec: ColumnSpec, values: np.ndarray) -> float:
        """Return the factor that converts `values` (NaN where unused) to the role's unit."""
        role, name = spec.role, spec.role.name
        if not role.unit:
            return 1.0
        if (unit := self.get_stated_unit(spec)) is not None:
            if name in self.declared_units and unit != role.unit and not spec.parent:
                self.notes.append(
                    f"{self.source} declares '{name}' in {format_unit(unit)}: converted to {role.unit}."
                )
            return float(unit.to(role.unit))
        if role.measured and (unit := self.declared_units.get(f"{name}_error")):
            self.notes.append(
                f"{self.source}: '{name}' is taken to be in {format_unit(unit)}, as its error is."
            )
            return float(unit.to(role.unit))
        if role.needs_unit and not spec.parent:
            raise InputError(
                f"{self.source} declares no unit for '{name}'. Give it, as in --unit {name}={role.unit}."
            )
        if role.suspect and (evidence := _find_contrary_evidence(spec, values[~np.isnan(values)])):
            name, likely_unit = spec.parent.name if spec.parent else name, role.suspect[1]
            raise InputError(
                f"{self.source} declares no unit for '{name}', and {evidence} suggests {likely_unit} rather "
                "than "
                f"{role.unit}. Say which, with --unit {name}={likely_unit} or --unit {name}={role.unit}."
            )
        if not spec.parent:
            self.assumed_units.append(name)
        return 1.0


def _find_contrary_evidence(spec: ColumnSpec, values: np.ndarray) -> str:
    """Describe what suggests the unit in `Role.suspect`; empty if nothing does."""
    role = spec.role
    if not (role.suspect and values.size):
        return ""
    if role.name.endswith("_error"):
        return f"a median error of {np.median(values):.3g}" if np.median(values) < role.suspect[0] else ""
    if role.suspect_range and values.size >= _MIN_ROWS:
        (low, high), magnitudes = role.suspect_range, values * np.sign(values[0])
        if low <= magnitudes.min() and magnitudes.max() < high:
            return f"their range, {values.min():.4g} to {values.max():.4g},"
    return ""
