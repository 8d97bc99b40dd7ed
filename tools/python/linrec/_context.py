"""Devices, and the contexts that each thread keeps for them."""

from __future__ import annotations

import os
import threading
from typing import NamedTuple

from . import _native


class Device(NamedTuple):
    selector: str
    """What LINREC_BACKEND calls it."""
    available: bool
    description: str
    """Its name, or why it is unavailable."""


def devices() -> list[Device]:
    """Every device of every backend. A backend with no device has one unavailable entry."""
    return [Device(*device) for device in _native.devices()]


class Context(NamedTuple):
    handle: _native.Handle
    selector: str
    memory: int


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.made: dict[object, Context] = {}

    def get(self, key: object, backend: str | None, threads: int) -> Context:
        if key not in self.made:
            self.made[key] = Context(*_native.context(backend, threads))
        return self.made[key]


_contexts = _Contexts()


def host_context(threads: int = 0) -> Context:
    """For host arrays. They stay on the CPU unless LINREC_BACKEND names another backend."""
    named = os.environ.get("LINREC_BACKEND", "")
    automatic = named.strip().lower() in ("", "auto")
    return _contexts.get((named, threads), "cpu" if automatic else None, threads)


def named_context(selector: str) -> Context:
    return _contexts.get(selector, selector, 0)
