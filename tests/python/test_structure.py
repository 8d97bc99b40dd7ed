"""The layout that docs/adding-an-op.md describes: folders, includes, and no cycle of calls."""

import graphlib
import re
import subprocess
import unittest

from test_command import BUILD, ROOT

BACKENDS = ["backend_cpu", "backend_cuda", "backend_opencl"]
LAYERS = ["runtime", "primitives", "common"]
FAMILIES = ["linear_attention", "scan", "ops"]
MAY_INCLUDE = (
    {layer: LAYERS[: i + 1] for i, layer in enumerate(LAYERS)}
    | {family: [*LAYERS, family] for family in FAMILIES}
    | {"reference": ["reference"], "table.c": LAYERS + FAMILIES}
)
BUILD_FILES = {"CMakeLists.txt", "embed.cmake", ".clang-tidy"}


def includes(folder):
    for path in (ROOT / folder).rglob("*"):
        if path.suffix in (".c", ".h", ".cu", ".cuh", ".cl"):
            for name in re.findall(r'#include "(.*)"', path.read_text()):
                yield path.relative_to(ROOT), name.split("/")


def symbols(paths, which):
    command = ["nm", "--extern-only", "--format=posix", "--print-file-name", which, *paths]
    for row in subprocess.check_output(command, text=True).splitlines():
        path, _, entry = row.rpartition(": ")
        name, kind, *_ = entry.split()
        if kind in "BDRTU":
            yield path, name


class Structure(unittest.TestCase):
    def test_a_backend_has_only_its_folders_and_its_table(self):
        for backend in BACKENDS:
            names = {path.name for path in (ROOT / backend).iterdir()}
            self.assertEqual(names - BUILD_FILES - MAY_INCLUDE.keys(), set(), backend)

    def test_includes_follow_the_layers(self):
        for backend in BACKENDS:
            for path, (top, folder, *_) in includes(backend):
                if top != "core":
                    self.assertEqual(top, backend, path)
                    self.assertIn(folder, MAY_INCLUDE[path.parts[1]], path)
        for path, (top, *_) in includes("core"):
            self.assertEqual(top, "core", path)

    def test_objects_have_no_cycle_of_calls(self):
        objects = (BUILD / "tests/objects.txt").read_text().split(";")
        home = {name: path for path, name in symbols(objects, "--defined-only")}
        calls = {path: set() for path in objects}
        for path, name in symbols(objects, "--undefined-only"):
            if name in home:
                calls[path].add(home[name])
        self.assertIn(home["lr_op_forward"], calls[home["lr_ssd"]])
        graphlib.TopologicalSorter(calls).prepare()


if __name__ == "__main__":
    unittest.main()
