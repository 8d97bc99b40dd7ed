"""The interfaces of other packages, on PyTorch tensors and on any device. Import one by name.

causal_conv1d, fla, forgetting, mamba_ssm, rwkv, trtllm, vmamba
"""
