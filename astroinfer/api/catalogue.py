"""``astroinfer models``."""

from collections.abc import Iterable, Iterator
from typing import Any

from astroinfer.api import setup
from astroinfer.api.listing import Listing
from astroinfer.runtime.scope import numerical_scope
from astroinfer.tables.roles import Role


@numerical_scope()
def models(model: str | None = None) -> Listing:
    """List the installed models, or describe one.

    Parameters
    ----------
    model
        A registered name, or the path of a model file. If None, all models are listed.

    Returns
    -------
    Listing
        The models; or one model's columns, options, parameters, units and default priors.
    """
    registry = setup.load_registry(model or "")
    if model is None:
        rows = [{"name": name, "summary": definition.summary} for name, definition in registry.models.items()]
        return Listing({"models": rows, "warnings": [{"text": text} for text in registry.failures]})
    definition = setup.get_model(registry, model)
    options = [
        {"name": option.name, "default": option.default, "description": option.description}
        for option in definition.options
    ]
    return Listing(
        {
            "columns": list(_describe_columns(definition.roles)),
            **(
                {"candidates": list(_describe_columns(definition.candidates))}
                if definition.candidates
                else {}
            ),
            "options": options,
            "parameters": [
                {"name": name, "unit": unit, "prior": prior} for name, unit, prior in definition.parameters
            ],
            "conventions": [{"text": text} for text in definition.conventions],
        }
    )


def _describe_columns(roles: Iterable[Role]) -> Iterator[dict[str, Any]]:
    """Yield a row for each role, and one for the error column of each measured role."""
    for role in roles:
        row = {"name": role.name, "unit": role.unit, "required": role.required}
        yield row | {"spellings": ", ".join(role.aliases), "description": role.description}
        if role.measured:
            yield row | {
                "name": f"{role.name}_error",
                "spellings": ", ".join(role.error_aliases),
                "description": "",
            }
