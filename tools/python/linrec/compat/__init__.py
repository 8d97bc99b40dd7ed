"""The interfaces of other packages, on PyTorch tensors and on any device.

Import one by name: causal_conv1d, fla, forgetting, mamba_ssm, rwkv, trtllm or vmamba. For code that
cannot be edited, `install` gives three of them the import paths of their originals.
"""

from ._install import install, uninstall

__all__ = ["install", "uninstall"]
