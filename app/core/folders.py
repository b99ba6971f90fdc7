"""Packages that keep one thing in each file, so that adding a file is all it takes to add a thing."""

import pkgutil
from importlib import import_module
from typing import Any


def gather(package: str, name: str) -> tuple[Any, ...]:
    """Join the tuples called `name` in the package's modules, in the order of the file names."""
    modules = pkgutil.iter_modules(import_module(package).__path__)
    return tuple(item for module in modules for item in getattr(import_module(f"{package}.{module.name}"), name, ()))
