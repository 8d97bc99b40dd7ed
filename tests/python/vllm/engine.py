"""engine.py MODEL SCENARIO: runs one scenario in a real vLLM engine, and prints what it saw.

The judge is transformers, in f32, on the tokens that the engine has chosen.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

DRAFTS, NEW_TOKENS = 3, 24


class Proposer:
    """Drafts the tokens of plain decoding, and spoils each position in turn, or none."""

    def __init__(self, config):
        self.known = json.loads(Path(os.environ["KNOWN_TOKENS"]).read_text())
        self.turn = 0

    def load_model(self, *args):
        pass

    def propose(self, sampled, lengths, tokens, **others):
        return [
            self.draft(tokens[i, : lengths[i]].tolist()) if s else [] for i, s in enumerate(sampled)
        ]

    def draft(self, so_far):
        known = next((row for row in self.known if row[:5] == so_far[:5]), [])
        drafts = (known[len(so_far) :] + [2] * DRAFTS)[:DRAFTS]
        self.turn += 1
        return [token ^ (i == self.turn % (DRAFTS + 1)) for i, token in enumerate(drafts)]


def start(model, **options):
    from vllm import LLM

    usual = dict(skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16", max_num_seqs=5)
    usual.update(max_model_len=1024, max_num_batched_tokens=48, enable_prefix_caching=False)
    usual.update(mamba_ssm_cache_dtype="float32", disable_log_stats=False)
    return LLM(model, **usual | options)


def generate(engine, prompts):
    from vllm import SamplingParams

    how = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False
    )
    return engine.generate([{"prompt_token_ids": p} for p in prompts], how, use_tqdm=False)


@torch.no_grad()
def logits(judge, tokens):
    return judge(torch.tensor([tokens]), use_cache=False).logits[0]


def worst_error(judge, results):
    errors = []
    for result in results:
        prompt, new = result.prompt_token_ids, result.outputs[0]
        want = logits(judge, [*prompt, *new.token_ids]).log_softmax(1)[len(prompt) - 1 :]
        for i, token in enumerate(new.token_ids):
            errors.append(abs(new.logprobs[i][token].logprob - float(want[i, token])))
    return float(torch.tensor(errors).max())


def random_tokens(judge, count):
    return torch.randint(2, judge.config.vocab_size, (count,)).tolist()


def mixed(model, judge):
    """The budget of tokens splits the prompts, and mixes them with other requests' steps."""
    prompts = [random_tokens(judge, count) for count in (5, 130, 1, 49, 77, 2, 20)]
    return {"error": worst_error(judge, generate(start(model), prompts))}


def drafts(model, judge):
    prompts = [random_tokens(judge, count) for count in (5, 130, 49, 77, 20, 9)]
    known = [list(prompt) for prompt in prompts]
    for row in known:
        for _ in range(NEW_TOKENS):
            row.append(int(logits(judge, row)[-1].argmax()))
    os.environ["KNOWN_TOKENS"] = f"{model}/known.json"
    Path(os.environ["KNOWN_TOKENS"]).write_text(json.dumps(known))
    how = dict(method="custom_class", model="engine.Proposer", num_speculative_tokens=DRAFTS)
    engine = start(model, speculative_config=how)
    error = worst_error(judge, generate(engine, prompts))
    metrics = {
        metric.name.removeprefix("vllm:spec_decode_"): metric for metric in engine.get_metrics()
    }
    reached = [metrics["num_drafts"].value, *metrics["num_accepted_tokens_per_pos"].values]
    return {"error": error, "reached": reached}


def prefixes(model, judge):
    """The second prompts end just past the hit, where decay cannot yet hide a wrong state."""
    engine = start(model, enable_prefix_caching=True, max_num_batched_tokens=1024)
    block = engine.llm_engine.vllm_config.cache_config.block_size
    shared = random_tokens(judge, 2 * block + 30)
    results = generate(engine, [shared])
    results += generate(engine, [shared[: 2 * block] + random_tokens(judge, n) for n in (1, 3)])
    cached = [result.num_cached_tokens / block for result in results]
    return {"error": worst_error(judge, results), "cached_blocks": cached}


if __name__ == "__main__":
    torch.manual_seed(0)
    model, scenario = sys.argv[1:]
    judge = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    print("\nRESULT", json.dumps(globals()[scenario](model, judge)))
