"""What tools/quickstart asks CMake for, on machines that stand-ins for its tools describe."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_command import ROOT


def configuration(gpus):
    """Its output, up to the line from the stand-in for CMake, which ends the script."""
    tools = {
        "nvidia-smi": f"printf '{gpus}'",
        "nvcc": "printf 'sm_86\\nsm_90\\nsm_120\\n'",
        "cmake": 'echo "cmake $*"; exit 1',
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, body in tools.items():
            Path(folder, name).write_text(f"#!/bin/sh\n{body}\n")
            Path(folder, name).chmod(0o755)
        environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "CUDACXX": "nvcc"}
        done = subprocess.run(ROOT / "tools/quickstart", env=environment, stdout=subprocess.PIPE)
    return done.stdout.decode()


class Quickstart(unittest.TestCase):
    def test_it_builds_for_the_gpus_that_there_are(self):
        for gpus, option in [
            ("", "-DLINREC_CUDA=OFF"),
            ("NVIDIA-SMI has failed\\n", "-DLINREC_CUDA=OFF"),
            ("7.5\\n", "-DLINREC_CUDA=OFF"),
            ("8.6\\n7.5\\n8.6\\n", "ARCHITECTURES=86-real"),
            ("12.0\\n9.0\\n", "ARCHITECTURES=90-real 120-real"),
            ("13.0\\n", "ARCHITECTURES=90-virtual"),
        ]:
            with self.subTest(gpus):
                printed = configuration(gpus)
                self.assertIn("for this machine alone", printed)
                self.assertRegex(printed, f"-B build/quickstart .*INSTALL=OFF .*{option}\n")


if __name__ == "__main__":
    unittest.main()
