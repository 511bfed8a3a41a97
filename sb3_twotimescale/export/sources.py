"""Collect the source code of this package's policy classes, for embedding in a stock zip.

If the policy class or an entry of ``policy_kwargs`` is defined in this package, its entire module is embedded, with the
package modules that it imports. They are all executed in one namespace, so they may import only ``ALLOWED_PACKAGES``,
the standard library, and each other in the form ``from sb3_twotimescale.module import name``.
"""

import ast
import inspect
import io
import sys
from collections.abc import Iterable
from importlib import import_module
from types import FunctionType
from typing import Any

import cloudpickle

PACKAGE = "sb3_twotimescale"
ALLOWED_PACKAGES = {"torch", "numpy", "gymnasium", "stable_baselines3", "sb3_contrib"}


def is_defined_in_package(value: object) -> bool:
    return isinstance(value, type | FunctionType) and str(value.__module__).partition(".")[0] == PACKAGE


def _get_imported_modules(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        return [statement.module or PACKAGE]
    return []


def collect_source(modules: Iterable[str]) -> str:
    """Return the concatenated source of ``modules`` and of the package modules that they import, dependencies first."""
    statements_by_module: dict[str, list[ast.stmt]] = {}

    def add_module(module: str) -> None:
        statements = []
        for statement in ast.parse(inspect.getsource(import_module(module))).body:
            imported = _get_imported_modules(statement)
            if isinstance(statement, ast.ImportFrom) and imported[0].startswith(f"{PACKAGE}."):
                add_module(imported[0])
                continue
            packages = {name.partition(".")[0] for name in imported}
            unsupported = sorted(packages - ALLOWED_PACKAGES - sys.stdlib_module_names)
            if unsupported:
                raise ValueError(f"A stock model can't embed {module}, because it imports {', '.join(unsupported)}")
            statements.append(statement)
        statements_by_module.setdefault(module, statements)

    for module in modules:
        add_module(module)
    return "\n".join(ast.unparse(statement) for statements in statements_by_module.values() for statement in statements)


class _DependencyCheckingPickler(cloudpickle.Pickler):
    """A pickler that raises at any reference to a class or function of this package."""

    def reducer_override(self, value: Any) -> object:
        if is_defined_in_package(value):
            raise ValueError(
                f"A stock model can't embed {value.__name__} of {PACKAGE}, which the policy's pickle refers to"
            )
        return super().reducer_override(value)


def check_no_package_references(value: object) -> None:
    """Raise ``ValueError`` if unpickling ``value`` would import this package."""
    _DependencyCheckingPickler(io.BytesIO()).dump(value)
