"""Every Python name of a release stays, and takes the calls that it took.

Run this file to print the names of today, for tests/promises/python.json.
"""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import linrec
import linrec.compat

PROMISED = Path(__file__).parents[2] / "promises/python.json"


def parameters(thing):
    """Each as its name and default; a `*` comes before the keywords."""
    words = []
    for p in inspect.signature(thing).parameters.values():
        if p.kind == p.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            words.append(p.name if p.default is p.empty else f"{p.name}={p.default!r}")
    return " ".join(words)


def interface():
    compat = [m.name for m in pkgutil.iter_modules(linrec.compat.__path__, "linrec.compat.")]
    found = {}
    for module in ["linrec", "linrec.compat", *(name for name in compat if "._" not in name)]:
        members = vars(importlib.import_module(module))
        for name, thing in members.items():
            home = getattr(thing, "__module__", None) or ""
            own = name in members["__all__"] if "__all__" in members else home == module
            if name.startswith("_") or not own:
                continue
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[f"{module}.{name}"] = "" if is_error else parameters(thing)
            for method in vars(thing) if inspect.isclass(thing) else ():
                if not method.startswith("_") and inspect.isfunction(getattr(thing, method)):
                    found[f"{module}.{name}.{method}"] = parameters(getattr(thing, method))
    return found


def test_names_and_parameters_stay():
    now = interface()
    for name, then in json.loads(PROMISED.read_text()).items():
        old, old_keywords = (part.split() for part in then.partition("*")[::2])
        new = now[name].split()
        assert new[: len(old)] == old and set(old_keywords) <= set(new), name
        assert all("=" in word for word in set(new) - {"*", *old, *old_keywords}), name


if __name__ == "__main__":
    print(json.dumps(interface(), indent=0))
