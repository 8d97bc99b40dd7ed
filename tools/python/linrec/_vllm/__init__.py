"""The plug-in that moves vLLM's gated-delta and Mamba-2 layers onto linrec.

vLLM calls `register` in each of its processes. Only `layers` imports vLLM.
"""

import logging
import os

# vLLM's metadata is private to it, and a change in its meaning would give wrong tokens in silence.
TESTED_VERSIONS = ("0.32.0",)

logger = logging.getLogger("vllm.plugins.linrec")  # so that it goes where vLLM's own messages go


def is_wanted() -> bool:
    value = os.environ.get("LINREC_VLLM", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"LINREC_VLLM is {value!r}, but must be 0 or 1")
    return value == "1"


def register() -> None:
    if not is_wanted():
        return
    import vllm

    if vllm.__version__.partition("+")[0] not in TESTED_VERSIONS:
        message = "linrec leaves every layer to vLLM %s, because it was tested only with %s"
        logger.warning(message, vllm.__version__, ", ".join(TESTED_VERSIONS))
        return
    from . import layers

    layers.register()
