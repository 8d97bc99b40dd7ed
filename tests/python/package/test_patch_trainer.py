"""A model trains under `Trainer` on packed batches, and then generates."""

import copy

import pytest
import torch
import transformers

import linrec
from formulas import close
from models import MODELS, build, step_ops, tokens

STEPS, BATCH, NEW_TOKENS = 4, 3, 5


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return None


def train_one_sample_at_a_time(model, samples):
    """Each step's loss: the mean over the tokens that its samples predict."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(STEPS):
        batch = samples[step * BATCH : (step + 1) * BATCH]
        logits = torch.cat([model(s[None], use_cache=False).logits[0, :-1] for s in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([s[1:] for s in batch]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5"])
def test_train_packed_and_generate(family, checkpointing, device, ran, tmp_path):
    model = build(family, device).train()
    samples = [tokens(n, device=device) for n in (5, 70, 2, 9, 3, 33, 64, 4, 17, 2, 65, 8)]
    want = train_one_sample_at_a_time(copy.deepcopy(model), samples)

    linrec.patch_transformers(model)
    options = dict(max_steps=STEPS, per_device_train_batch_size=BATCH, logging_steps=1)
    options.update(optim="sgd", learning_rate=0.05, lr_scheduler_type="constant", max_grad_norm=0)
    options.update(use_cpu=device == "cpu", gradient_checkpointing=checkpointing)
    options.update(save_strategy="no", report_to=[], disable_tqdm=True)
    trainer = InOrder(
        model,
        transformers.TrainingArguments(tmp_path, **options),
        transformers.DataCollatorWithFlattening(),
        [{"input_ids": sample.tolist()} for sample in samples],
    )
    trainer.train()
    got = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert got == pytest.approx(want, rel=2e-5)
    # Each model has one recurrent layer. The check calls the ops too, but never goes backwards.
    assert all(ran.count(op + "_backward") == STEPS for op in MODELS[family][0])

    options = dict(max_new_tokens=NEW_TOKENS, do_sample=False, use_cache=True)
    options.update(return_dict_in_generate=True, output_logits=True)
    model.eval().generate(samples[3][None], **options)
    ran.clear()
    generated = model.generate(samples[3][None], **options)
    assert sorted(ran) == sorted([*MODELS[family][0]] + [*step_ops(family)] * (NEW_TOKENS - 1))
    linrec.unpatch_transformers(model)
    whole = model(generated.sequences[:, :-1], use_cache=False).logits
    close(torch.stack(generated.logits, 1), whole[:, -NEW_TOKENS:])
