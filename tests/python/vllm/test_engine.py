"""The plug-in in a real vLLM engine on the CPU. tools/check-vllm sets that up and runs this."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

HERE = Path(__file__).parent
BOUND = 0.15  # on a log-probability, for an engine in bf16

# Without these, vLLM reaches for the network.
OFFLINE = dict(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
OFFLINE.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

SHARED = dict(vocab_size=256, hidden_size=128, intermediate_size=128, num_hidden_layers=3)
SHARED.update(num_attention_heads=2, num_key_value_heads=1, head_dim=64)
DELTA = dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32)
DELTA.update(linear_value_head_dim=64)
DELTA.update(layer_types=["linear_attention", "full_attention", "linear_attention"])
EXPERTS = dict(mlp_only_layers=[0, 1], num_experts=2, num_experts_per_tok=2)
EXPERTS.update(moe_intermediate_size=64, shared_expert_intermediate_size=64)
MAMBA = dict(layers_block_type=["mamba", "attention", "mamba"], mamba_num_heads=4, n_groups=2)
MAMBA.update(mamba_head_dim=32, ssm_state_size=64, chunk_size=16, time_step_min=1e-9)
MODELS = {
    "qwen3_5_text": ("gated_delta_mixer", DELTA),
    "qwen3_next": ("gated_delta_mixer", DELTA | EXPERTS),
    "nemotron_h": ("ssd", MAMBA),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """Its memory is long and its mixers are strong, so that a wrong state shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SHARED, **MODELS[request.param][1])
    made = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in made.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (0.4 if "conv1d" in name else 0.08))
            if name.endswith(("A_log", "dt_bias")):
                parameter.uniform_(-3, -1)
    folder = tmp_path_factory.mktemp(request.param)
    made.to(torch.bfloat16).save_pretrained(folder)
    return folder, MODELS[request.param][0]


def run(model, scenario):
    """What the scenario saw, and the op's lines of linrec's log."""
    folder, op = model
    environment = {**os.environ, **OFFLINE, "VLLM_CPU_KVCACHE_SPACE": "1", "PYTHONPATH": str(HERE)}
    environment |= {"LINREC_VLLM": "1", "LINREC_LOG": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [sys.executable, HERE / "engine.py", folder, scenario]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    seen = json.loads(re.search("^RESULT (.*)", done.stdout, re.MULTILINE)[1])
    print(op, scenario, seen)
    assert seen["error"] < BOUND
    return seen, re.findall("^linrec: (.*)", done.stderr, re.MULTILINE), op


def test_mixed_batches(model):
    _, log, op = run(model, "mixed")
    assert sum(line.startswith(op + ":") for line in log) >= 2 * 24


def test_drafts_that_are_partly_rejected(model):
    seen, log, _ = run(model, "drafts")
    assert seen["reached"] == sorted(set(seen["reached"]), reverse=True) and seen["reached"][-1]
    assert sum(line.endswith("with snapshots") for line in log) >= 2 * 6


def test_prefix_hits(model):
    seen, log, op = run(model, "prefixes")
    assert seen["cached_blocks"] == [0, 2, 2]
    assert any(line.startswith(op + ":") for line in log)
    if op == "ssd":  # vLLM asks only this layer for a checkpoint inside a prompt
        assert any("with snapshots" in line for line in log)
