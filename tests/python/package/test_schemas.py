"""Exported programs call `torch.ops.linrec` by position, so its schemas only grow at their ends.

Run this file to print the schemas of today, for tests/promises/torch_ops.txt.
"""

from pathlib import Path

import torch

import linrec.torch_library  # noqa: F401
from linrec import _torch_signature
from linrec._schema import OPS

PROMISED = Path(__file__).parents[2] / "promises/torch_ops.txt"


def schemas():
    return {s.name: s for s in torch._C._jit_get_all_schemas() if s.name.startswith("linrec::")}


def test_schemas_only_gain_arguments_with_defaults():
    now = schemas()
    for line in PROMISED.read_text().splitlines():
        then = torch._C.parse_schema(line)
        assert str(now[then.name]).startswith(line.partition(") -> ")[0])
        assert now[then.name].is_backward_compatible_with(then), line


def test_later_fields_follow_the_first_signature(monkeypatch):
    op = OPS["gated_delta"]
    q, state_in, algorithm = (op.position[name] for name in ("q", "state_in", "algorithm"))
    monkeypatch.setitem(_torch_signature.FIRST_FIELDS, op.name, q + 1)
    signature = _torch_signature.Signature(op, [q, state_in, algorithm], "bool a, bool b")
    assert signature.schema("Tensor") == (
        "(Tensor q, bool a, bool b, Tensor? state_in=None, int algorithm=0) -> Tensor"
    )
    values, *own = signature.values(["q", "a", "b", "state"])
    assert signature.arguments(values, *own) == ["q", "a", "b", "state", 0]


if __name__ == "__main__":
    print(*sorted(map(str, schemas().values())), sep="\n")
