"""A user's function of whole columns or of parameters, with errors that cite the source line."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from astroinfer.builtin.terms import find_error_line, format_exception
from astroinfer.errors import ModelError


class FunctionError(ModelError):
    """A user's function raised an exception, which other types of arguments might avoid."""


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A function that is called with keywords.

    Attributes
    ----------
    name, location
        Its name in the model, and the model's name in messages.
    function
        The callable.
    """

    name: str
    location: str
    function: Callable[..., Any]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of each named argument; `inspect.Parameter.empty` if it has none."""
        if not callable(self.function):
            raise ModelError(f"{self.location}: {self.name} must be a function.")
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @property
    def required(self) -> list[str]:
        """The names of the arguments that have no default."""
        return [name for name, default in self.defaults.items() if default is inspect.Parameter.empty]

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self.function(**arguments)
        except ModelError:
            raise
        except Exception as error:
            raise self.convert_error(error) from error

    def convert_error(self, error: Exception) -> FunctionError:
        """Return an error that cites the function, and its last line in the traceback of `error`."""
        code = getattr(inspect.unwrap(getattr(self.function, "func", self.function)), "__code__", None)
        line = code and find_error_line(error, code.co_filename)
        location = f"{Path(code.co_filename).name}, line {line}" if code and line else self.location
        return FunctionError(f"{location}: {self.name} raised {format_exception(error)}")
