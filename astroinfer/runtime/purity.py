"""Whether Python source can depend on anything besides itself and the numerical libraries."""

import ast
from functools import lru_cache

_PURE_MODULES = {"astroinfer", "jax", "numpy", "numpyro", "scipy", "math", "cmath", "operator", "functools"}
_PURE_MODULES |= {"itertools", "collections", "dataclasses", "typing", "enum", "pathlib", "__future__"}
# The names through which the built-ins and those modules reach files, the environment or unseeded state.
_IMPURE_PREFIXES = ("open", "load", "read", "memmap", "fromfile", "fromregex", "genfrom", "recfrom", "__")
_IMPURE_NAMES = {"io", "os", "sys", "lib", "datasets", "random", "rvs", "examples", "SkyMap", "ctypeslib"}
_IMPURE_NAMES |= {"eval", "exec", "getattr", "globals", "input", "vars"}
_IMPURE_NAMES |= {"exists", "is_file", "is_dir", "stat", "glob", "rglob", "iterdir", "walk", "cwd"}
_PURE_DUNDERS = {"__file__", "__name__", "__init__", "__post_init__", "__all__", "__future__"}


@lru_cache(maxsize=256)
def is_self_contained(source: bytes, package: str = "") -> bool:
    """Return whether `source` imports only `package` and `_PURE_MODULES`, and uses no impure name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:
        return False
    modules, names = set[str](), set[str]()
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                modules.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                modules.add(package if level else str(module))
                names.update(alias.name for alias in aliases)
            case ast.Name(id=name) | ast.Attribute(attr=name):
                names.add(name)
    names = (names | {part for module in modules for part in module.split(".")}) - _PURE_DUNDERS
    if {module.partition(".")[0] for module in modules} - _PURE_MODULES - {package}:
        return False
    return not any(name in _IMPURE_NAMES or name.startswith(_IMPURE_PREFIXES) for name in names)
