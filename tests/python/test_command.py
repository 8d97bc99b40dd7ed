"""The linrec command, the library file and the first example, as a user meets them.

LINREC_BUILD names the build folder.
"""

import json
import math
import os
import re
import struct
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LINREC_BUILD", ROOT / "build"))
CASE = ROOT / "tests/golden/small/gated_delta-slots.safetensors"
TRAINING = ROOT / "tests/golden/small/selective_scan-packed.safetensors"
CODES = {"F64": "d", "F32": "f", "F16": "e", "I32": "i", "I64": "q", "U8": "B"}
TINY = ["gated_delta", "time=20", "key_heads=1", "heads=2", "key_dim=8", "value_dim=4"]


def load(path):
    """Metadata, and {name: [dtype, shape, values]}."""
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    metadata = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        form = f"<{math.prod(entry['shape'])}{CODES[entry['dtype']]}"
        values = struct.unpack_from(form, data, 8 + length + entry["data_offsets"][0])
        tensors[name] = [entry["dtype"], entry["shape"], list(values)]
    return metadata, tensors


def encode(metadata, tensors, padding=0):
    header, data = {"__metadata__": metadata}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
        offsets = [len(data), len(data) + len(packed)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += packed
    text = json.dumps(header).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


def linrec(*arguments, **settings):
    return subprocess.run(
        [BUILD / "linrec", *map(str, arguments)],
        env={**os.environ, "LINREC_BACKEND": "cpu", **settings},
        capture_output=True,
        text=True,
    )


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.case = self.folder / "my case.safetensors"
        self.out = self.folder / "out.safetensors"
        self.metadata, self.tensors = load(CASE)

    def save(self, padding=0):
        self.case.write_bytes(encode(self.metadata, self.tensors, padding))
        return self.case

    def succeeds(self, *arguments, **settings):
        result = linrec(*arguments, **settings)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def refuses(self, cause, *arguments, **settings):
        before = {path: path.read_bytes() for path in self.folder.iterdir()}
        result = linrec(*arguments, **settings)
        self.assertIn(result.returncode, (1, 2), result.stderr)
        self.assertIn(cause, result.stderr)
        self.assertNotIn("Sanitizer", result.stderr)
        self.assertEqual({path: path.read_bytes() for path in self.folder.iterdir()}, before)


class Run(InFolder):
    def test_writes_results_as_f32(self):
        for dtype, bound in (("f32", 2e-5), (" BF16 ", 0.01)):
            result = self.succeeds("run", CASE, "-o", self.out, "--dtype", dtype)
            self.assertEqual(result.stdout.count(": ok"), 2)
            written = load(self.out)[1]
            self.assertEqual(list(written), ["out", "state_out"])
            for name, (kind, shape, got) in written.items():
                want = self.tensors[f"expect.{name}"]
                self.assertEqual([kind, shape], want[:2])
                self.assertLess(math.dist(got, want[2]), bound * math.hypot(*want[2]))

    def test_writes_a_gradient_for_each_float_input(self):
        tensors = load(TRAINING)[1]
        result = self.succeeds("run", TRAINING, "-o", self.out)
        written = load(self.out)[1]
        self.assertEqual(
            {f"expect.{name}" for name in written}, {n for n in tensors if "expect" in n}
        )
        self.assertEqual(result.stdout.count(": ok"), len(written))
        for name, (_, shape, got) in written.items():
            want = tensors[f"expect.{name}"]
            self.assertEqual(shape, want[1])
            self.assertLess(math.dist(got, want[2]), 2e-4 * math.hypot(*want[2]))

    def test_gradients_as_typed(self):
        self.succeeds("run", TRAINING, "-o", self.out)
        clean = self.out.read_bytes()
        self.metadata, tensors = load(TRAINING)
        self.tensors = {f" {name.upper()} ": tensor for name, tensor in tensors.items()}
        self.succeeds("run", self.save(), "-o", self.out)
        self.assertEqual(self.out.read_bytes(), clean)

    def test_bad_gradients(self):
        self.metadata, good = load(TRAINING)
        short = ["F32", [1, 1, 12], [0] * 12]
        slots = ["I32", [5], [0, 1, 2, 3, 4]]
        for cause, tensors in (
            ("grads.out.shape[1] is 1, but time is 140", {**good, "grad.out": short}),
            ('"grad.x": selective_scan has no such input', {**good, "grad.x": good["x"]}),
            ("backward takes no slots", {**good, "slots_in": slots}),
            ("no grad.out", {n: t for n, t in good.items() if not n.startswith("grad.")}),
        ):
            self.tensors = tensors
            self.refuses(cause, "run", self.save(), "-o", self.out)

    def test_other_writers_give_the_same_file(self):
        self.succeeds("run", CASE, "-o", self.out)
        clean = self.out.read_bytes()
        self.metadata = {"OP": " Gated_Delta ", "qk_l2norm ": "True", "algorithm": "AUTO"}
        self.tensors = {n: t for n, t in reversed(self.tensors.items()) if "expect" not in n}
        for name, dtype in (("q", "F16"), ("beta", "F64"), ("slots_in", "I64")):
            self.tensors[name][0] = dtype
        self.tensors["V"] = self.tensors.pop("v")
        for padding in range(3):
            self.out.unlink()
            self.succeeds("run", f"--output={self.out}", self.save(padding))
            self.assertEqual(self.out.read_bytes(), clean)

    def test_options_and_types_as_people_spell_them(self):
        self.tensors = {n: t for n, t in self.tensors.items() if "expect" not in n}
        self.succeeds("run", self.save(), "-o", self.out, "--dtype", "bf16")
        clean = self.out.read_bytes()
        for key, dtype in (("qk_l2_norm", "bfloat16"), ("QK-L2Norm", "torch.bfloat16")):
            self.metadata = {"op": "gated-delta", key: "1", "dtypes": "float32, FP16, BFloat16"}
            self.succeeds("run", self.save(), "-o", self.out, "--dtype", dtype)
            self.assertEqual(self.out.read_bytes(), clean)

    def test_fails_past_a_bound(self):
        self.tensors["expect.out"][2][0] += 1
        result = linrec("run", self.save(), "-o", self.out)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, r"out +error .* bound 2.00e-05: FAILED")

    def test_bad_flags(self):
        self.refuses("-o OUT", "run", CASE)
        self.refuses("needs a value", "run", CASE, "-o")
        self.refuses("needs a case file", "run", "-o", self.out)
        self.refuses("--fast", "run", CASE, "-o", self.out, "--fast")
        self.refuses('"f64"', "run", CASE, "-o", self.out, "--dtype", "f64")
        self.refuses('"metal"', "run", CASE, "-o", self.out, LINREC_BACKEND="metal")
        self.refuses("cannot write", "run", CASE, "-o", self.folder / "absent/out")
        self.refuses("overwrite the case file", "run", self.save(), "-o", self.case)

    def test_bad_bytes(self):
        self.out.write_text("an earlier result")
        self.refuses("No such file", "run", self.case, "-o", self.out)
        self.refuses("regular file", "run", self.folder, "-o", self.out)
        whole = CASE.read_bytes()
        for cause, data in (
            ("only 0 bytes", b""),
            ("not a safetensors file", b"op,q,k\n1,2,3\n"),
            ("not a JSON object", struct.pack("<Q", 3) + b"[1]"),
            ("truncated", whole[:100]),
            ("truncated", whole[:-1]),
        ):
            self.case.write_bytes(data)
            self.refuses(cause, "run", self.case, "-o", self.out)

    def test_bad_contents(self):
        beta = self.tensors["beta"]
        for cause, metadata, tensors in (
            ('no "op"', {"op": None}, {}),
            ('no op "attention"', {"op": "attention"}, {}),
            ('scale is "0,5"', {"scale": "0,5"}, {}),
            ('algorithm is "fast"', {"algorithm": "fast"}, {}),
            ("gives scale two values", {"scale": "1", "Scale": "2"}, {}),
            ('slack is "nan"', {"slack": "nan"}, {}),
            ("hold for bf16, not for f32", {"dtypes": "bf16"}, {}),
            ("beta is required", {}, {"beta": None}),
            ("needs the pool state_in", {}, {"state_in": None}),
            ('"betas": gated_delta has no such input', {}, {"betas": beta}),
            ("has it twice", {}, {"Beta": beta}),
            ("its dtype is U8", {}, {"beta": ["U8", [1], [0]]}),
            ("a float type", {}, {"beta": ["I32", [1, 1, 1], [0]]}),
            ("[batch, time, heads]", {}, {"beta": ["F32", [32], beta[2]]}),
            ("beta.shape[1] is 4", {}, {"beta": ["F32", [1, 4, 8], beta[2]]}),
            ("its shape needs", {}, {"beta": ["F32", [1, 8, 1 << 40], beta[2]]}),
            ("the result's is 8", {}, {"expect.out": ["F32", [1, 1, 1, 1], [0]]}),
        ):
            with self.subTest(cause):
                self.metadata, self.tensors = (
                    {key: value for key, value in (old | new).items() if value is not None}
                    for old, new in zip(load(CASE), (metadata, tensors), strict=True)
                )
                self.refuses(cause, "run", self.save(), "-o", self.out)

    def test_bad_slot_is_named(self):
        self.tensors["slots_in"][2][1] = 6
        for check in ("0", " On"):
            self.refuses("slots_in[1] is 6", "run", self.save(), "-o", self.out, LINREC_CHECK=check)

    def test_large_file_of_another_format_is_not_read(self):
        with self.case.open("wb") as file:
            file.write(b"GGUF\3\0\0\0")
            file.truncate(1 << 36)
        self.assertIn("not a safetensors file", linrec("run", self.case, "-o", self.out).stderr)


class Others(InFolder):
    def test_devices(self):
        lines = self.succeeds("devices").stdout.splitlines()
        backends = {re.match("[a-z]+", line)[0] for line in lines}
        self.assertEqual(backends, {"cuda", "opencl", "cpu", "reference"})
        listed = self.succeeds("devices", OCL_ICD_VENDORS=str(self.folder)).stdout
        self.assertRegex(listed, r"opencl +unavailable: .*install")

    def test_selftest(self):
        self.assertRegex(self.succeeds("selftest").stdout, r"[1-9]\d* passed, 0 failed")

    def test_bench_prints_json(self):
        lines = self.succeeds("bench", "--json", "--case", "CPU-gdn", "time=4").stdout
        line = json.loads(lines.splitlines()[0])
        self.assertEqual(
            [line[k] for k in ("case", "pass", "backend")], ["cpu-gdn", "forward", "cpu"]
        )
        self.assertTrue(all(line[key] > 0 for key in ("us", "floor_us", "workspace_bytes")))

    def test_bench_trains(self):
        words = ["bench", "--json", "--check", "--case", "cpu-scan", "time=40", "channels=8"]
        lines = [json.loads(line) for line in self.succeeds(*words).stdout.splitlines()]
        self.assertEqual([line["pass"] for line in lines], ["forward", "train"])
        self.assertEqual([line["saved_bytes"] > 0 for line in lines], [False, True])
        self.assertEqual(
            json.loads(self.succeeds(*words, "--pass", " Train").stdout)["pass"], "train"
        )
        self.refuses("forward or train", *words, "--pass", "back")
        self.refuses("nothing to train", *words, "--pass", "train", "shuffled")
        self.refuses("has no gradient", *words, "grad.dt_softplus")

    def test_bench_scales_tokens_and_packed_sequences(self):
        def lines(*words):
            printed = self.succeeds("bench", "--json", "--check", *TINY, *words).stdout
            return [json.loads(line) for line in printed.splitlines()]

        for small, large in ("time=20", "time=200"), ("packed=3+20", "packed=" + "3+20+" * 10):
            tenth, _, *scaled = lines("--scaling", small)
            for key in "error", "workspace_bytes":
                self.assertEqual([s[key] for s in scaled], [line[key] for line in lines(large)])
            self.assertNotIn("time_ratio", tenth)
            ratio = scaled[0]["workspace_bytes"] / tenth["workspace_bytes"]
            self.assertAlmostEqual(scaled[0]["memory_ratio"], ratio)
        self.refuses("must follow time=N", "bench", "wkv4", "tenfold", "time=2", "channels=2")

    def test_bench_sweeps_a_case(self):
        flags = ["--sweep", "--case", "cpu-conv", "--json", "--pass", "forward"]
        output = self.succeeds("bench", *flags, "channels=3").stdout
        base, *changed = map(json.loads, output.splitlines())
        self.assertIn("time=8191", [line["change"] for line in changed])
        for line in changed:
            ratio = line["time_ratio"] * base["floor_us"] / line["floor_us"]
            self.assertAlmostEqual(line["floor_ratio"] / ratio, 1, delta=0.05)
        self.refuses("only these cases: gdn-prefill", "bench", "--sweep", "--case", "cpu-wkv")
        self.refuses("only these cases", "bench", "--sweep", *TINY)
        self.refuses("do not go together", "bench", "--sweep", "--scaling")

    def test_bench_takes_sizes_and_logs_its_kernel(self):
        result = self.succeeds("bench", "--check", *TINY, "BF16", LINREC_LOG="1")
        self.assertRegex(result.stdout, r"gated_delta +forward .*: ok")
        self.assertIn("gated_delta: cpu, bf16, chunked", result.stderr)

    def test_bad_arguments(self):
        self.refuses("name a command")
        self.refuses('no command "train"', "train")
        self.refuses("takes no arguments", "selftest", "quick")
        self.refuses("gdn-prefill", "bench", "--case", "gdn")
        self.refuses("--threads", "bench", "--threads", "0")
        self.refuses("needs value_dim=N", "bench", *TINY[:-1])
        self.refuses('"time=2k"', "bench", *TINY, "time=2k")
        self.refuses('"width=3"', "bench", *TINY, "width=3")
        self.refuses("k has no axis that it may leave out", "bench", *TINY, "k=shared")
        layer = ["mamba2", "time=2", "model_dim=4", "heads=2", "head_dim=4", "state_dim=4"]
        self.refuses("needs groups=N", "bench", *layer, "width=4")
        self.refuses("needs width=N", "bench", *layer, "Groups=1")
        self.refuses('groups is "1.5"', "bench", *layer, "width=4", "groups=1.5")
        self.refuses("limit of key_dim", "bench", *TINY, "key_dim=100000")

    def test_damaged_program_cache_is_rebuilt(self):
        if "opencl:0" not in self.succeeds("devices").stdout:
            self.skipTest("no OpenCL device")
        cache = self.folder / "new/cache"
        settings = {"LINREC_BACKEND": "opencl", "LINREC_CACHE_DIR": str(cache), "LINREC_LOG": "1"}
        for expected in ("building", "loaded", "building"):
            log = self.succeeds("run", CASE, "-o", self.out, **settings).stderr
            self.assertEqual(set(re.findall(r"opencl: (\w+)", log)), {expected})
            for entry in cache.iterdir() if expected == "loaded" else ():
                entry.write_bytes(entry.read_bytes()[:-1])

    def test_program_cache_with_two_writers_or_none(self):
        if "opencl:0" not in self.succeeds("devices").stdout:
            self.skipTest("no OpenCL device")

        def run(cache):
            settings = {"LINREC_BACKEND": "opencl", "LINREC_CACHE_DIR": cache, "LINREC_LOG": "1"}
            log = self.succeeds("run", CASE, "-o", os.devnull, **settings).stderr
            return set(re.findall(r"opencl: (\w+)", log))

        with ThreadPoolExecutor() as pool:
            self.assertIn("building", set().union(*pool.map(run, [self.folder] * 2)))
        self.assertEqual(run(self.folder), {"loaded"})
        self.assertEqual({entry.suffix for entry in self.folder.iterdir()}, {".bin"})
        self.assertEqual(run("/proc"), {"building"})  # which even root cannot write to


class Library(unittest.TestCase):
    def output(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def test_exports_exactly_what_the_headers_declare(self):
        headers = "".join(path.read_text() for path in (ROOT / "include/linrec").iterdir())
        exported = self.output("nm", "-D", "--defined-only", "-j", BUILD / "liblinrec.so").split()
        self.assertEqual(set(exported), set(re.findall(r"LR_API [^(]*\b(lr_\w+)\(", headers)))

    def test_needs_no_gpu_software(self):
        dynamic = self.output("readelf", "-d", BUILD / "liblinrec.so")
        self.assertIn("liblinrec.so.0", dynamic)
        self.assertNotRegex(dynamic, r"NEEDED.*lib(cu|nv|OpenCL|stdc)")

    def test_headers_have_no_implicit_padding(self):
        for header in (ROOT / "include/linrec").iterdir():
            flags = ["-std=c11", "-Wpadded", "-Wpedantic", "-Werror", "-fsyntax-only", "-xc"]
            self.assertEqual(self.output("cc", *flags, f"-I{ROOT}/include", header), "")

    def test_example(self):
        self.assertEqual(self.output(BUILD / "example_delta_rule"), "3 4 3 4\n")


if __name__ == "__main__":
    unittest.main()
