"""Context parallel: ops whose tokens are shared out among the ranks of a process group.

Each rank passes its own consecutive tokens, in the order of the ranks, and gets their outputs. The
ranks may have different numbers of tokens. The other keywords are those of the op itself, with
these differences:

- `group` is the process group. None is every process.
- `seq_offsets` counts the tokens of all ranks, and is the same on each. It is read on the host.
- There are no states, slots or snapshots, and `out` is allocated.

Every rank must make the same calls, and run backward through each of them. The gradient of a
parameter is that of the rank's own tokens, so sum it over the ranks, as in data parallel.

A rank's tokens take a state S to M S + N. The ranks exchange those summaries, and each then makes
the usual call from the state that the ranks before it leave. Backwards they exchange G, the
gradient that a rank's own outputs give its first state.
"""

from typing import Any

from torch import Tensor

from ._across_ranks import Convolution, Recurrence

__all__ = ["causal_conv", "gated_delta", "gated_linear", "ssd"]


def gated_delta(*, group: Any = None, seq_offsets: Any = None, **arguments: Any) -> Tensor:
    """`linrec.gated_delta` on this rank's tokens."""
    return Recurrence("gated_delta", group, seq_offsets, arguments).run()


def gated_linear(*, group: Any = None, seq_offsets: Any = None, **arguments: Any) -> Tensor:
    """`linrec.gated_linear` on this rank's tokens."""
    return Recurrence("gated_linear", group, seq_offsets, arguments).run()


def ssd(*, group: Any = None, seq_offsets: Any = None, **arguments: Any) -> Tensor:
    """`linrec.ssd` on this rank's tokens."""
    return Recurrence("ssd", group, seq_offsets, arguments).run()


def causal_conv(*, group: Any = None, seq_offsets: Any = None, **arguments: Any) -> Tensor:
    """`linrec.causal_conv` on this rank's tokens."""
    return Convolution("causal_conv", group, seq_offsets, arguments).run()
