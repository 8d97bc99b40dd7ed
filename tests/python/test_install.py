"""Programs outside the project, built each way that it offers. LINREC_BUILD names the build."""

import json
import os
import re
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_command import BUILD, ROOT


def output(*command, **settings):
    environment = {**os.environ, "LINREC_BACKEND": "cpu", **settings}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


class Outside(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        output("cmake", "--install", BUILD, "--prefix", cls.folder / "first")
        cls.prefix = (cls.folder / "first").rename(cls.folder / "moved here")
        cls.lib = next(cls.prefix.glob("**/liblinrec.a")).parent

    def build(self, folder, *options):
        output("cmake", "-S", ROOT / "tests/outside", "-B", folder, *options)
        output("cmake", "--build", folder, "--parallel", os.cpu_count())
        self.assertEqual(output(folder / "shared"), "3 4 3 4\n")
        self.assertEqual(output(folder / "static"), "3 4 3 4\n")
        self.assertNotIn("liblinrec", output("ldd", folder / "static"))
        output(folder / "cxx")

    def test_command(self):
        self.assertIn(str(self.prefix), output("ldd", self.prefix / "bin/linrec"))
        self.assertRegex(output(self.prefix / "bin/linrec", "devices"), r"cpu .*\(chosen\)")

    def test_find_package(self):
        self.build(self.folder / "package", "-DWAY=package", f"-DCMAKE_PREFIX_PATH={self.prefix}")

    def test_readme_example_by_pkg_config(self):
        def flags(*which):
            path = str(self.lib / "pkgconfig")
            return shlex.split(output("pkg-config", *which, "linrec", PKG_CONFIG_PATH=path))

        source, program = self.folder / "main.c", self.folder / "program"
        (shown,) = re.findall(r"```c\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
        source.write_text(shown)
        output("cc", "-Wall", "-Werror", source, *flags("--cflags", "--libs"), "-o", program)
        self.assertEqual(output(program, LD_LIBRARY_PATH=str(self.lib)), "3 4 5 6\n")
        static = [f.replace("-llinrec", "-l:liblinrec.a") for f in flags("--static", "--libs")]
        output("cc", source, *flags("--cflags"), *static, "-o", program)
        self.assertEqual(output(program), "3 4 5 6\n")

    def test_source_in_a_parent_project(self):
        """The parent's -ffast-math must not reach the kernels, nor any flag of ours the parent."""
        folder = self.folder / "source"
        options = ["-DLINREC_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS=-ffast-math"]
        options += ["-DLINREC_CPU_ISAS=generic"]
        for way in "subdirectory", "fetch":
            self.build(folder, f"-DWAY={way}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options)
            self.assertNotRegex((folder / "CMakeCache.txt").read_text(), r"(?m)^\w*(CJSON|CMOCKA)")
            for entry in json.loads((folder / "compile_commands.json").read_text()):
                ours = "_deps" in entry["directory"]
                self.assertEqual("-fno-fast-math" in entry["command"], ours)
                if not ours:
                    self.assertNotRegex(entry["command"], " -(W|D|std|fopenmp|fPIC|fvis)")
        output("cmake", "--install", folder, "--prefix", self.folder / "parent")
        self.assertFalse((self.folder / "parent").exists())

    def test_each_header_compiles_alone(self):
        headers = sorted((self.prefix / "include/linrec").iterdir())
        self.assertEqual([h.name for h in headers], sorted(os.listdir(ROOT / "include/linrec")))
        strict = ["-pedantic-errors", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
        for header in headers:
            for language in ["cc", "-xc", "-std=c11"], ["c++", "-xc++", "-std=c++17"]:
                output(*language, *strict, "-I", self.prefix / "include", header)

    def test_libraries_define_only_the_api(self):
        def symbols(*arguments):
            return sorted(output("nm", "--defined-only", "--just-symbols", *arguments).split())

        shared = symbols("--dynamic", self.lib / "liblinrec.so")
        self.assertEqual([name for name in shared if not name.startswith("lr_")], [])
        self.assertEqual(symbols("--extern-only", self.lib / "liblinrec.a"), shared)


if __name__ == "__main__":
    unittest.main()
