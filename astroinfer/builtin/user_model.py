"""A user's model, from a file, a module or a function, and the hash that identifies it in runs."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from astroinfer.builtin.code_hash import calls_numpyro_sample, hash_definitions
from astroinfer.builtin.terms import find_error_line, format_exception
from astroinfer.errors import InputError, ModelError
from astroinfer.files import hash_file
from astroinfer.model.names import split_name
from astroinfer.runtime.purity import is_self_contained

TERM_NAMES = (
    "population",
    "measurement",
    "marginal",
    "conditional",
    "selection",
    "detection",
    "selection_limits",
)
SETTING_NAMES = ("observed", "true", "group", "priors", "bounds", "units", "limits", "total", "traceable")
DEFINITION_NAMES = (*TERM_NAMES, *SETTING_NAMES, "numpyro_model", "log_likelihood", "derived")
_MODEL_DEFINITION = re.compile(rb"\b(numpyro_model|log_likelihood|measurement|population)\b")


@dataclass(frozen=True)
class UserModel:
    """The definitions of a user's model.

    Attributes
    ----------
    name, location
        The model's name in runs, and the name of its file or function in messages.
    sha256
        The hash of its file, or else of its code. For an imported module, both, joined by ``+``.
    namespace
        What it defines, by name.
    is_self_contained
        Whether it is a file whose hash determines its behaviour, as it reads and imports nothing else.
    """

    name: str
    location: str
    sha256: str
    namespace: Mapping[str, Any]
    is_self_contained: bool = False

    @property
    def summary(self) -> str:
        return (self.namespace.get("__doc__") or "Your own model").strip().partition("\n")[0]

    def create_error(self, message: str) -> ModelError:
        """Create a ModelError that names the model before `message`."""
        return ModelError(f"{self.location}: {message}")

    def read_mapping(self, key: str) -> dict[str, Any]:
        """Return the setting `key`, which must be a dict by name; empty if it is not defined."""
        mapping = self.namespace.get(key, {})
        if not (isinstance(mapping, Mapping) and all(isinstance(name, str) for name in mapping)):
            raise self.create_error(f"{key} must be a dict by name.")
        return dict(mapping)


def is_python_object(model: Any) -> bool:
    """Return whether `model` is a function, a module or a namespace, and not a name or a path."""
    return not isinstance(model, str | os.PathLike | None)


def find_module_file(name: str) -> Path | None:
    """Return the file of the importable module `name`, without executing it, if it defines a model."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    paths = [Path(*name.split(".")).with_suffix(".py")]
    with suppress(ImportError, ValueError, AttributeError):
        if not paths[0].is_file() and (spec := find_spec(name)) and spec.origin:
            paths = [Path(spec.origin)]
    with suppress(OSError):
        if paths[0].suffix == ".py" and _MODEL_DEFINITION.search(paths[0].read_bytes()):
            return paths[0]
    return None


def load_user_model(
    model: Any, prior_names: Collection[str] = (), name: str = "", expected_sha256: str = ""
) -> UserModel:
    """Load a user's model.

    Parameters
    ----------
    model
        The path of a file, which is executed; a function; or a module or another object with attributes.
    prior_names
        The parameters that have priors. A function that takes one is a log-likelihood.
    name, expected_sha256
        From a run, the model's name and its hash. A file with another hash is not executed.

    Returns
    -------
    UserModel
    """
    expected_file_hash, _, expected_code_hash = expected_sha256.partition("+")
    if is_python_object(model):
        user_model = _wrap_object(model, prior_names)
        file_hash, _, code_hash = user_model.sha256.partition("+")
        is_same = code_hash == expected_code_hash if expected_code_hash else file_hash == expected_file_hash
    else:
        user_model = _execute_model_file(Path(model).expanduser(), expected_file_hash)
        is_same = not expected_code_hash or expected_code_hash == _hash_namespace(user_model.namespace)
    if expected_sha256 and not is_same:
        raise InputError(
            f"{user_model.location} is not the model that this run was fitted with: its code, or a value "
            "that it uses, has changed. Restore it, or fit again."
        )
    return replace(user_model, name=name or user_model.name, sha256=expected_sha256 or user_model.sha256)


def has_hash(model: Any, sha256: str, prior_names: Collection[str]) -> bool:
    """Return whether `model`, a path or a Python object, has a hash in `sha256`. It is not executed."""
    own_hash = _wrap_object(model, prior_names).sha256 if is_python_object(model) else hash_file(model)
    return not set(own_hash.split("+")).isdisjoint(sha256.split("+"))


def _hash_namespace(namespace: Mapping[str, Any]) -> str:
    return hash_definitions({name: namespace[name] for name in DEFINITION_NAMES if name in namespace})


def _wrap_object(model: Any, prior_names: Collection[str]) -> UserModel:
    defines_model = any(hasattr(model, name) for name in ("numpyro_model", "log_likelihood", *TERM_NAMES[:2]))
    namespace = {name: getattr(model, name) for name in DEFINITION_NAMES if hasattr(model, name)}
    name = getattr(getattr(model, "func", model), "__name__", "model")
    if isinstance(model, ModuleType):
        namespace, path = dict(vars(model)), Path(getattr(model, "__file__", None) or "")
        if path.suffix == ".py" and (file_hash := hash_file(path)):
            return UserModel(path.name, path.name, f"{file_hash}+{_hash_namespace(namespace)}", namespace)
    elif callable(model) and not defines_model:
        parameter_names = {split_name(item)[0] for item in (*prior_names, *namespace.get("priors", ()))}
        takes_parameters = not parameter_names.isdisjoint(inspect.signature(model).parameters)
        is_likelihood = (takes_parameters or name == "log_likelihood") and not calls_numpyro_sample(model)
        namespace["log_likelihood" if is_likelihood else "numpyro_model"] = model
    elif not defines_model:
        raise InputError(
            f"The model is a {type(model).__name__}, but must be a name, a file, a module or a function. "
            "Give the model first, and then the data."
        )
    name = f"{'model' if name == '<lambda>' else name}()"  # the brackets keep it apart from registered names
    return UserModel(name, name, _hash_namespace(namespace), namespace)


def _execute_model_file(path: Path, expected_sha256: str) -> UserModel:
    """Verify the hash of `path` if one is expected, and execute the file."""
    import cloudpickle

    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the model file {path}: {error.strerror}.") from None
    sha256 = hashlib.sha256(source).hexdigest()
    if expected_sha256 and sha256 != expected_sha256:
        raise InputError(f"{path} is not the file that this run was fitted with. Restore it, or fit again.")
    module = ModuleType(f"astroinfer_model_{sha256[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    packages = [parent.name for parent in path.resolve().parents if (parent / "__init__.py").is_file()]
    module.__package__ = ".".join(reversed(packages))  # for relative imports
    cloudpickle.register_pickle_by_value(module)  # a cluster's workers do not have the file
    try:
        exec(compile(source, str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        line = find_error_line(error, str(path)) or getattr(error, "lineno", None) or 1
        raise ModelError(f"{path.name}, line {line}: {format_exception(error)}") from None
    return UserModel(path.name, path.name, sha256, vars(module), is_self_contained(source))
