"""What a call does whatever kind of array it has: views, outputs, and copies to a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import _native
from ._context import Context
from ._schema import F32, Op

if TYPE_CHECKING:
    from ._native import Values, View


def time_is_last(op: Op, position: int, strides: tuple[int, ...]) -> bool:
    """Whether a result should follow this input in having its tokens adjacent in memory."""
    along_time = op.keeps_time_last and op.fields[position].axes[1:2] == ["time"]
    return along_time and strides[1] == 1 and strides[-1] != 1


class Call(ABC):
    def __init__(self, op: Op, values: list[Any], context: Context) -> None:
        self.op = op
        self.context = context
        self.values = values
        self.views = self.views_of(values)
        self.needs: tuple[int, int] | None = None  # bytes of workspace and `saved`, once known

    @abstractmethod
    def view(self, position: int, array: Any) -> View: ...

    @abstractmethod
    def dtype_code(self, dtype: Any) -> int | None: ...

    @abstractmethod
    def new(self, shape: tuple[int, ...], dtype: int, time_last: bool, zeroed: bool) -> Any: ...

    def views_of(self, values: list[Any]) -> Values:
        views, view = values.copy(), self.view
        for i in self.op.tensors:
            array = values[i]
            if array is not None:
                views[i] = view(i, array)
        return views

    def query(self, gradients: Values | None = None) -> tuple[list[View], int, int]:
        return _native.query(self.context.handle, self.op.index, self.views, gradients)

    def allocate_outputs(self, return_state: bool, out_dtype: Any) -> None:
        op, values = self.op, self.values
        if values[op.out] is not None and out_dtype is not None:
            raise op.refusal(op.out, "has a type of its own, so out_dtype must be None")
        if values[op.out] is None and op.get(values, "squares") is not None:
            code = F32 if out_dtype is None else self.dtype_code(out_dtype)
            values[op.out] = self.new(self.views[0][3], code or F32, False, False)
            self.views[op.out] = self.view(op.out, values[op.out])
        missing = [i for i in (op.outputs if return_state else (op.out,)) if values[i] is None]
        if not missing:
            return
        planned, workspace_bytes, saved_bytes = self.query()
        for i in missing:
            _, _, dtype, shape, _ = planned[op.outputs.index(i)]
            if i != op.out:
                values[i] = self.new(shape, dtype, False, op.stores_part(values, i, shape))
            else:
                code = dtype if out_dtype is None else self.dtype_code(out_dtype)
                if code is None or code not in (dtype, F32):
                    raise op.refusal(i, f"is float32 or of the activations' type, not {out_dtype}")
                time_last = time_is_last(op, 0, self.views[0][4])
                values[i] = self.new(shape, code, time_last, False)
                if len(missing) == 1 and code == dtype and not time_last:  # as the query supposed
                    self.needs = workspace_bytes, saved_bytes
            self.views[i] = self.view(i, values[i])

    @contextmanager
    def copies(self, lists: list[Values], written: list[View | None]) -> Iterator[list[Values]]:
        """Moves the views in the lists to the device, and at the end the written ones back."""
        handle, copies = self.context.handle, {}
        try:
            for view in {value for values in lists for value in values if isinstance(value, tuple)}:
                copies[view] = _native.allocate(handle, view)
                _native.copy(handle, copies[view], view)
            yield [[copies.get(value, value) for value in values] for values in lists]
            for view in copies.keys() & written:
                _native.copy(handle, view, copies[view])
        finally:
            for copy in copies.values():
                _native.free(handle, copy)

    def run_on_copies(self, gradients: Values | None = None) -> None:
        """Runs host arrays on a device. Outputs go there too: a call may write only part."""
        op = self.op
        descriptors = [self.views] if gradients is None else [self.views, gradients]
        written = [descriptors[-1][i] for i in (op.written if gradients is None else op.inputs)]
        with self.copies(descriptors, written) as moved:
            backward = None if gradients is None else moved[1]
            _native.run(self.context.handle, op.index, moved[0], backward, None, None, None)
