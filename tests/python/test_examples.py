"""The RWKV-4 generator, the serving loop and the tensor-parallel example, as a user runs them.

LINREC_BUILD names the build folder, and LINREC_TEST_DATA one whose models/ has a real model.
"""

import math
import os
import random
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_command import BUILD, encode, linrec, load

MODEL = Path(os.environ.get("LINREC_TEST_DATA") or "/nonexistent") / "models/tiny-rwkv4.safetensors"
BACKENDS = sorted(set(re.findall(r"^(cpu|\w+(?=:0))\b", linrec("devices").stdout, re.MULTILINE)))


def run(*command, backend="cpu", **settings):
    environment = {**os.environ, "LINREC_BACKEND": backend, **settings}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def made_up_model(vocabulary, channels, hidden, layers):
    """Under RWKV-LM's names, with its [1, 1, channels] mixes."""
    shapes = {"emb.weight": [vocabulary, channels], "head.weight": [vocabulary, channels]}
    norms = ["blocks.0.ln0", "ln_out"]
    for block in (f"blocks.{layer}" for layer in range(layers)):
        norms += [f"{block}.ln1", f"{block}.ln2"]
        for name in ("att.key", "att.value", "att.receptance", "att.output", "ffn.receptance"):
            shapes[f"{block}.{name}.weight"] = [channels, channels]
        shapes[f"{block}.ffn.key.weight"] = [hidden, channels]
        shapes[f"{block}.ffn.value.weight"] = [channels, hidden]
        for name in ("att.time_decay", "att.time_first"):
            shapes[f"{block}.{name}"] = [channels]
        for part, letters in (("att", "kvr"), ("ffn", "kr")):
            shapes |= {f"{block}.{part}.time_mix_{x}": [1, 1, channels] for x in letters}
    shapes |= {f"{norm}.{part}": [channels] for norm in norms for part in ("weight", "bias")}
    draw = random.Random(4).randint
    return {
        name: ["F32", shape, [draw(-64, 64) / 64 for _ in range(math.prod(shape))]]
        for name, shape in shapes.items()
    }


class PlainModel:
    """RWKV-4 as its paper has it, a token at a time."""

    def __init__(self, tensors, layers):
        self.values = {name: tensor[2] for name, tensor in tensors.items()}
        self.channels = tensors["emb.weight"][1][1]
        self.layers = layers
        self.state = {}

    def carried(self, name):
        return self.state.setdefault(name, [0.0] * self.channels)

    def norm(self, name, x):
        mean = sum(x) / len(x)
        spread = math.sqrt(sum((v - mean) ** 2 for v in x) / len(x) + 1e-5)
        weight, bias = self.values[f"{name}.weight"], self.values[f"{name}.bias"]
        return [(v - mean) / spread * weight[i] + bias[i] for i, v in enumerate(x)]

    def linear(self, name, x):
        weight = self.values[f"{name}.weight"]
        rows = range(0, len(weight), len(x))
        return [sum(weight[row + i] * v for i, v in enumerate(x)) for row in rows]

    def project(self, part, name, x):
        mix, last = self.values[f"{part}.time_mix_{name[0]}"], self.carried(part)
        mixed = [v * mix[i] + last[i] * (1 - mix[i]) for i, v in enumerate(x)]
        return self.linear(f"{part}.{name}", mixed)

    def gated(self, part, x, y):
        gate = self.project(part, "receptance", x)
        self.state[part] = x
        return [v / (1 + math.exp(-gate[i])) for i, v in enumerate(y)]

    def attend(self, part, x):
        a, b, y = self.carried(f"{part}.a"), self.carried(f"{part}.b"), []
        values = self.project(part, "value", x)
        for i, key in enumerate(self.project(part, "key", x)):
            now = math.exp(self.values[f"{part}.time_first"][i] + key)
            y.append((a[i] + now * values[i]) / (b[i] + now))
            decay = math.exp(-math.exp(self.values[f"{part}.time_decay"][i]))
            a[i], b[i] = decay * a[i] + math.exp(key) * values[i], decay * b[i] + math.exp(key)
        return self.linear(f"{part}.output", self.gated(part, x, y))

    def feed_forward(self, part, x):
        hidden = [max(v, 0) ** 2 for v in self.project(part, "key", x)]
        return self.gated(part, x, self.linear(f"{part}.value", hidden))

    def logits(self, token):
        x = self.values["emb.weight"][token * self.channels :][: self.channels]
        x = self.norm("blocks.0.ln0", x)
        for block in (f"blocks.{layer}" for layer in range(self.layers)):
            for step, part, norm in ((self.attend, "att", 1), (self.feed_forward, "ffn", 2)):
                added = step(f"{block}.{part}", self.norm(f"{block}.ln{norm}", x))
                x = [v + added[i] for i, v in enumerate(x)]
        return self.linear("head", self.norm("ln_out", x))


class Generator(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name) / "my model.safetensors"
        self.tensors = made_up_model(vocabulary=11, channels=8, hidden=20, layers=2)
        self.path.write_bytes(encode({}, self.tensors))

    def output(self, *arguments, backend="cpu"):
        result = run(BUILD / "example_rwkv4", *arguments, backend=backend)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def refuses(self, message, *arguments):
        result = run(BUILD / "example_rwkv4", *arguments)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn(message, result.stderr)

    def check_logits(self, path, prompt, want):
        for backend in [*BACKENDS, "reference"]:
            for flags in ([], ["--one-by-one"]):
                with self.subTest(backend=backend, flags=flags):
                    got = self.output("--logits", *flags, path, prompt, backend=backend).split()
                    for ours, theirs in zip(got, want, strict=True):
                        self.assertAlmostEqual(float(ours), theirs, delta=1e-4)

    @unittest.skipUnless(MODEL.exists(), "LINREC_TEST_DATA has no model")
    def test_byte_level_model(self):
        self.check_logits(MODEL, '"in', load(MODEL)[1]["expect.logits"][2])
        for dtype in ("f32", "BF16"):
            text = self.output("--tokens", 12, "--dtype", dtype, MODEL, "The meaning of life is")
            self.assertEqual(text, " and and and\n")

    def test_token_ids(self):
        prompt = [3, 10, 0, 7, 7, 1] * 3
        model = PlainModel(self.tensors, layers=2)
        logits = [model.logits(token) for token in prompt][-1]
        self.check_logits(self.path, str(prompt), logits)
        generated = []
        for _ in range(5):
            generated.append(logits.index(max(logits)))
            logits = model.logits(generated[-1])
        text = self.output("--tokens", 5, self.path, " ".join(map(str, prompt)))
        self.assertEqual(list(map(int, text.split())), generated)

    def test_the_names_that_transformers_saves(self):
        spellings = {
            "emb.": "embeddings.",
            ".ln0.": ".pre_ln.",
            ".att.": ".attention.",
            ".ffn.": ".feed_forward.",
            "mix_k": "mix_key",
            "mix_v": "mix_value",
            "mix_r": "mix_receptance",
        }

        def spelt(name):
            for ours, theirs in spellings.items():
                name = name.replace(ours, theirs)
            return name if name == "head.weight" else "rwkv." + name

        renamed = {spelt(name): tensor for name, tensor in self.tensors.items()}
        for tied in False, True:
            if tied:
                del renamed["head.weight"]
                self.tensors["head.weight"] = self.tensors["emb.weight"]
            model = PlainModel(self.tensors, layers=2)
            self.path.write_bytes(encode({}, renamed))
            self.check_logits(self.path, "3 10", [model.logits(token) for token in (3, 10)][-1])
        del renamed["rwkv.blocks.1.attention.time_first"]
        self.path.write_bytes(encode({}, renamed))
        self.refuses("no tensor rwkv.blocks.1.attention.time_first", self.path, "1")

    def test_bad_input_is_named(self):
        self.refuses("usage", self.path)
        self.refuses("the prompt is empty", self.path, " ")
        self.refuses('has "11", but this model takes token ids from 0 to 10', self.path, "1 11")
        self.refuses('has "Hello"', self.path, "Hello")
        self.refuses('--tokens is "many"', "--tokens", "many", self.path, "1")
        self.refuses("absent.safetensors", "absent.safetensors", "1")
        self.tensors["blocks.1.ffn.value.weight"][1] = [20, 8]
        self.path.write_bytes(encode({}, self.tensors))
        self.refuses("blocks.1.ffn.value.weight has 20 rows of 8", self.path, "1")
        del self.tensors["blocks.0.att.time_first"]
        self.path.write_bytes(encode({}, self.tensors))
        self.refuses("no tensor blocks.0.att.time_first", self.path, "1")


@unittest.skipUnless(
    shutil.which("mpirun") and (BUILD / "example_tensor_parallel").exists(), "no Open MPI"
)
class TensorParallel(unittest.TestCase):
    def on_ranks(self, ranks):
        return run(
            *("mpirun", "--oversubscribe", "--allow-run-as-root", "-n", ranks),
            BUILD / "example_tensor_parallel",
            OMPI_MCA_btl="self,vader",  # shared memory alone
            OMPI_MCA_btl_vader_single_copy_mechanism="none",  # which containers allow
            ASAN_OPTIONS="detect_leaks=0",  # Open MPI leaks, in plugins that it then unloads
        )

    def test_ranks_equal_one(self):
        for ranks in (2, 4):
            result = self.on_ranks(ranks)
            self.assertEqual(result.returncode, 0, result.stderr)
            (error,) = re.findall(rf"{ranks} ranks differ from one by (\S+)", result.stdout)
            self.assertLess(float(error), 2e-5)

    def test_a_bad_split_says_why(self):
        result = self.on_ranks(3)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("3 ranks cannot share 8 heads", result.stderr)


class Speculative(unittest.TestCase):
    def test_drafts_and_a_shared_prefix_give_plain_decoding(self):
        for backend in BACKENDS:
            done = run(BUILD / "example_speculative", backend=backend)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
            steps = re.search(r"40 tokens each in (\d+) steps, and 0 differ", done.stdout)[1]
            self.assertIn(int(steps), range(11, 20))


if __name__ == "__main__":
    unittest.main()
