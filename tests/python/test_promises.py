"""What a C program and a state from release 0.1 rely on. LINREC_BUILD names the build folder."""

import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from test_command import BUILD, ROOT

PROMISES = ROOT / "tests/promises"
HEADERS = [PROMISES / "0.1", ROOT / "include"]
KIND_OF_TYPE = "__builtin_classify_type"


class Promises(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.program = Path(folder.name) / "program"

    def output(self, *command):
        done = subprocess.run(command, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout

    def test_old_program_opens_a_state_of_each_version(self):
        source = (ROOT / "core/serving/cache_export.c").read_text()
        latest = int(re.search(r"FORMAT_VERSION = (\d+)", source)[1])
        library = [f"-L{BUILD}", "-llinrec", f"-Wl,-rpath,{BUILD}"]
        for headers in HEADERS:
            compiler = ["cc", "-std=c11", "-Wall", "-Werror", "-I", headers]
            self.output(*compiler, PROMISES / "program.c", *library, "-o", self.program)
            for version in range(1, latest + 1):
                self.output(self.program, PROMISES / f"state-{version}.bin")

    def test_constants_and_fields_keep_their_values_and_places(self):
        """libabigail sees no constants, and passes over the fields of a struct that may grow."""
        header = (HEADERS[0] / "linrec/serving.h").read_text()
        names = set(re.findall(r"\bLR_\w+", header))
        facts = sorted(name for name in names if not name.startswith(("LR_API", "LR_VERSION")))
        for body, struct in re.findall(r"typedef struct \w+ {(.*?)} (\w+);", header, re.DOTALL):
            for field in re.findall(r"\b(?!reserved)(\w+)(?:\[\w+\])?[;,]", body):
                facts += [f"offsetof({struct}, {field})"]
                facts += [f"{of}((({struct} *)0)->{field})" for of in ("sizeof", KIND_OF_TYPE)]
        self.assertGreater(len(facts), 400)

        source = self.program.with_suffix(".c")
        lines = [f'printf("{fact} is %ld\\n", (long){fact});' for fact in facts]
        includes = [f"#include <{name}.h>" for name in ("linrec/serving", "stddef", "stdio")]
        source.write_text("\n".join([*includes, "int main(void) {", *lines, "}"]))
        printed = []
        for headers in HEADERS:
            self.output("cc", "-I", headers, source, "-o", self.program)
            printed.append(self.output(self.program).splitlines())
        self.assertEqual(*printed)


if __name__ == "__main__":
    unittest.main()
