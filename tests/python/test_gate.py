"""The gate in front of OpenCL's matrix units, with faults planted in the kernels.

A fault is an edit to the kernels' text within a copy of the library. The tiles are the plain body,
unless LINREC_OPENCL_TILES names an emulation.
"""

import os
import unittest

from test_command import BUILD, InFolder, linrec

TILES = os.environ.get("LINREC_OPENCL_TILES", "plain")
LINEAR = "linear bf16 bias time=28 inputs=40 outputs=24"
SSD = "ssd bf16 D time=40 heads=2 groups=1 head_dim=8 state_dim=16"

# Each is a layout that a compiler or a reader of the specification could get wrong.
WRONG_LAYOUTS = {
    "plain": [
        ("column), 1, 16};", "column), 16, 1};"),
        ("column + TILE_LANE), 16);", "column + TILE_LANE), 1);"),
    ],
    "emulate": [
        ("(short2)(even[i], odd[i])", "(short2)(odd[i], even[i])"),
        ("mad_k16(a.bottom, b,", "mad_k16(a.top, b,"),
    ],
    "emulate-16": [("(columns + 16 * TILE_LANE)", "(columns + 8 * TILE_LANE)")],
}


@unittest.skipIf(linrec("devices", LINREC_BACKEND="opencl").returncode, "OpenCL has no device")
class Gate(InFolder):
    def plant(self, right="", wrong=""):
        library = (BUILD / "liblinrec.so.0").read_bytes()
        if right:
            self.assertEqual(library.count(right.encode()), 1)
            self.assertLessEqual(len(wrong), len(right))
            library = library.replace(right.encode(), wrong.ljust(len(right)).encode())
        (self.folder / "liblinrec.so.0").write_bytes(library)

    def run_planted(self, words, **settings):
        own = {
            "LD_LIBRARY_PATH": str(self.folder),
            "LINREC_CACHE_DIR": str(self.folder / "cache"),
            "LINREC_BACKEND": "opencl",
            "LINREC_OPENCL_TILES": TILES,
            "LINREC_LOG": "1",
        }
        return self.succeeds(*words.split(), **own | settings)

    def log_of_right_results(self, problem, which="forward"):
        result = self.run_planted(f"bench --check --pass {which} {problem}")
        self.assertIn(": ok", result.stdout)
        return result.stderr

    def test_sound_kernels_pass_and_the_verdicts_are_kept(self):
        self.plant()
        first, second = (self.log_of_right_results(LINEAR) for _ in range(2))
        for log in first, second:
            self.assertIn("linear: opencl:0, bf16, on matrix units", log)
        for check in "check_tiles", "linear_blocks|linear_shuffles":
            self.assertRegex(first, check)
            self.assertNotRegex(second, check)
        self.assertIn("with matrix units", self.run_planted("devices").stdout)

    def test_the_setting_turns_them_off_before_any_runs(self):
        self.plant()
        result = self.run_planted("devices", LINREC_OPENCL_TILES=" Off ")
        self.assertIn("without matrix units (LINREC_OPENCL_TILES is off)", result.stdout)
        self.assertNotIn("check_tiles", result.stderr)
        self.refuses(
            "LINREC_OPENCL_TILES", "selftest", LINREC_BACKEND="opencl", LINREC_OPENCL_TILES="xmx"
        )

    def test_a_wrong_layout_fails_the_self_test(self):
        for fault in WRONG_LAYOUTS[TILES]:
            self.plant(*fault)
            self.assertIn("self-test gave wrong results", self.run_planted("devices").stdout)
        self.assertNotIn("on matrix units", self.log_of_right_results(LINEAR))

    def test_a_self_test_that_does_not_build_is_no_error(self):
        self.plant("void check_tiles(", "void check tiles(")
        self.assertIn("(OpenCL failed to build check_tiles", self.run_planted("devices").stdout)
        self.assertNotIn("on matrix units", self.log_of_right_results(LINEAR))

    def test_a_program_that_does_not_build_is_no_error(self):
        self.plant("void linear_tiles(", "void linear tiles(")
        log = self.log_of_right_results(LINEAR)
        self.assertIn("the trial of linear on matrix units could not run", log)

    def test_a_kernel_that_stores_nothing_fails_its_trial(self):
        self.plant("c.outputs - first_output);\n    to.", "0);\n    to.")
        report = self.run_planted(f"bench --check {LINEAR}").stdout
        self.assertIn("linear failed its trial", report)
        self.assertIn("linear failed its trial", self.run_planted("devices").stdout)

    def test_a_wrong_gradient_costs_only_its_own_pass(self):
        self.plant("AT(gradient[n], r, w) += scaled;", "AT(gradient[n], r, w) -= scaled;")
        log = self.log_of_right_results(SSD, "train")
        self.assertIn("the trial of ssd backward on matrix units gave other results", log)
        self.assertIn("ssd: opencl:0, bf16, chunked, on matrix units", log)
        self.assertNotIn("ssd backward: opencl:0, bf16, chunked, on matrix units", log)


if __name__ == "__main__":
    unittest.main()
