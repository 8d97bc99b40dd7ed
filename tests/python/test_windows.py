"""What .ci/windows has built, installed and used under Wine, without MinGW's runtimes at hand."""

import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_command import ROOT
from test_install import output

CASE = ROOT / "tests/golden/small/rms_norm-sigmoid.safetensors"
PROGRAM = """
#include <linrec/serving.h>
int start(void) {
    static float x[] = {3, -3}, out[2];
    static const int64_t shape[] = {1, 1, 1, 2};
    static lr_rms_norm_args args = {.size = sizeof args};
    lr_context *context;
    if (lr_tensor_wrap(x, LR_MEMORY_HOST, LR_F32, 4, shape, &args.x) ||
        lr_tensor_wrap(out, LR_MEMORY_HOST, LR_F32, 4, shape, &args.out) ||
        lr_context_create(0, &context) || lr_rms_norm(context, &args, 0))
        return 1;
    return out[0] > 0.99f && out[1] < -0.99f ? 42 : 2;
}
int _fltused;
"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


class Installed(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.prefix = Path(folder.name) / "Program Files"
        output("cmake", "--install", ROOT / "build/windows", "--prefix", cls.prefix)
        cls.linrec = "wine", cls.prefix / "bin/linrec.exe"

    def test_the_dll_needs_only_windows_and_exports_only_the_api(self):
        tables = output("x86_64-w64-mingw32-objdump", "-p", self.prefix / "bin/linrec.dll")
        self.assertEqual(set(re.findall(r"DLL Name: (.*)", tables)), {"KERNEL32.dll", "msvcrt.dll"})
        exported = re.findall(r"(?m)^\t\[ *\d+\] (\w+)$", tables)
        self.assertIn("lr_gated_delta", exported)
        self.assertEqual([name for name in exported if not name.startswith("lr_")], [])

    def test_devices_and_selftest(self):
        listed = output(*self.linrec, "devices")
        self.assertRegex(listed, r"opencl +unavailable: .*OpenCL\.dll")
        self.assertRegex(listed, r"cpu .*\(chosen\)")
        output(*self.linrec, "selftest")
        output(*self.linrec, "bench", "--check", "--case", "cpu-norm", "time=64")

    def test_run_replaces_its_output_but_never_its_case(self):
        case, out = Path(shutil.copy(CASE, self.prefix / "case")), self.prefix / "out"
        out.write_text("old")
        self.assertIn("ok", output(*self.linrec, "run", case, "-o", out))
        self.assertIn(b'"op":"rms_norm"', out.read_bytes())
        output(*self.linrec, "run", case, "-o", "NUL")
        refused = run(*self.linrec, "run", case, "-o", self.prefix / "CASE")
        self.assertIn("would overwrite the case file", refused.stderr)
        self.assertEqual(case.read_bytes(), CASE.read_bytes())

    def test_headers_suit_msvc_and_follow_windows_h(self):
        """clang stands in for MSVC, here without the attributes that only it would take."""
        msvc = "clang", "--target=x86_64-pc-windows-msvc", "-ffreestanding"
        options = "-I", self.prefix / "include", "-Wall", "-pedantic-errors", "-Werror"
        for header in (self.prefix / "include/linrec").iterdir():
            self.assertNotIn("__attribute__", output(*msvc, *options, "-E", "-xc", header))
            for language in "-xc", "-xc++":
                output(*msvc, *options, "-fsyntax-only", language, header)
            mingw = "x86_64-w64-mingw32-gcc-posix", "-include", "windows.h"
            output(*mingw, *options, "-fsyntax-only", "-xc", header)

        source, program = self.prefix / "main.c", self.prefix / "bin/main.exe"
        source.write_text(PROGRAM)
        linking = "-fuse-ld=lld", "-nostdlib", "-Wl,/entry:start,/subsystem:console"
        output(*msvc, *options, *linking, source, self.prefix / "lib/linrec.lib", "-o", program)
        self.assertEqual(run("wine", program).returncode, 42)


if __name__ == "__main__":
    unittest.main()
