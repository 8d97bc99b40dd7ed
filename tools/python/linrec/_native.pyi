from typing import Any, NewType, TypeAlias

Handle = NewType("Handle", object)
View: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]
"""An lr_tensor: data, memory, dtype, shape and strides."""
Values: TypeAlias = list[Any]
"""A descriptor: a view, a number or None for each field, in the op's order."""

VERSION: int

class Error(RuntimeError): ...
class ArgumentError(Error, ValueError): ...
class UnsupportedError(Error, NotImplementedError): ...

def devices() -> list[tuple[str, bool, str]]:
    """Each device's selector, whether it is available, and its description."""

def context(backend: str | None, threads: int, /) -> tuple[Handle, str, int]:
    """A new context, its selector and its kind of memory."""

def allocate(context: Handle, like: View, /) -> View: ...
def free(context: Handle, view: View, /) -> None: ...
def copy(context: Handle, to: View, source: View, /) -> None: ...
def read_dlpack(capsule: object, /) -> tuple[View, bool]:
    """A view that lasts as long as the capsule, and whether a write to it reaches the array."""

def ops() -> list[tuple[str, bool, list[tuple[str, int, int, int, list[str], list[str]]]]]:
    """Each op's name, whether it has a backward, and its fields as in `_schema.Field`."""

def query(
    context: Handle, op: int, values: Values, gradients: Values | None, /
) -> tuple[list[View], int, int]:
    """The outputs, and the bytes of workspace and of `saved`."""

def validate(context: Handle, op: int, values: Values, /) -> None:
    """Raises what the call would for its descriptor. No address is followed."""

def run(
    context: Handle,
    op: int,
    values: Values,
    gradients: Values | None,
    queue: int | None,
    workspace: View | None,
    saved: View | None,
    /,
) -> None: ...
def summarise(
    context: Handle,
    op: int,
    values: Values,
    transition: View,
    queue: int | None,
    workspace: View | None,
    /,
) -> int:
    """Without a workspace, it only returns the bytes that one needs."""
