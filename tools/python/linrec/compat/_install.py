"""Answers imports of the original packages, and questions about their versions."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .._native import ArgumentError
from ._paths import PACKAGES, has_module


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name.strip()).lower()


def _lack(name: str) -> str:
    package = name.partition(".")[0]
    return f"linrec.compat stands in for {package}, and lacks {name}"


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        child = f"{self.__name__}.{name}"
        if not has_module(child):
            raise AttributeError(_lack(child))
        return importlib.import_module(child)


class _Metadata(Distribution):
    def __init__(self, package: str, name: str) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\n"
            f"Version: {PACKAGES[package].version}\nSummary: Provided by linrec.compat\n",
            "top_level.txt": package,
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder, Loader):
    """Every module is a package here, so that `from module import name` asks for a missing name."""

    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        if has_module(name):
            return ModuleSpec(name, self, origin="linrec.compat", is_package=True)
        if sys._getframe(2).f_globals["__name__"] == "importlib.util":
            return None  # the caller only asks whether it exists
        raise ModuleNotFoundError(_lack(name))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        package, _, path = module.__name__.partition(".")
        source = importlib.import_module(f".{package}", __package__)
        for entry in PACKAGES[package].modules.get(path, "").split():
            theirs, _, ours = entry.partition("=")
            setattr(module, theirs, getattr(source, ours or theirs))
        if not path:
            vars(module)["__version__"] = PACKAGES[package].version

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        wanted = context and context.name
        for package in sorted(self.packages):
            for name in PACKAGES[package].distributions:
                if not wanted or _normalized(wanted) == name:
                    yield _Metadata(package, name)


_finder = _Finder()


def _is_installed(package: str) -> bool:
    """A folder without __init__.py, as an uninstalled package may leave, does not count."""
    if sys.modules.get(package) is not None:
        return getattr(sys.modules[package], "__file__", None) is not None
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _forget(package: str) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


def _package_named(name: str) -> str:
    for package, row in PACKAGES.items():
        if _normalized(name) in (package, *row.distributions):
            return package
    raise ArgumentError(f"{name!r} is not one of the packages {', '.join(PACKAGES)}")


def install(*packages: str, shadow: bool = False) -> list[str]:
    """Makes mamba_ssm, causal_conv1d and fla importable in this process, or only those named.

    A package that is really installed is left alone with a warning, unless `shadow` is set. Call
    this before the code that imports them. Returns those that linrec now stands in for.
    """
    for package in [_package_named(name) for name in packages or PACKAGES]:
        if package in _finder.packages:
            continue
        if not shadow and _is_installed(package):
            message = f"{package} is installed, so linrec leaves it; shadow=True replaces it"
            warnings.warn(message, stacklevel=2)
            continue
        _forget(package)
        _finder.packages.add(package)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return sorted(_finder.packages)


def uninstall() -> None:
    """Undoes `install` for later imports. What has been imported keeps working."""
    while _finder.packages:
        _forget(_finder.packages.pop())
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
