"""The installed package, on a free-threaded Python."""

import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import linrec


def decode(seed):
    random = np.random.default_rng(seed)
    state = np.zeros((1, 2, 8, 8), "f")
    for _ in range(200):
        q, k, v = random.standard_normal((3, 1, 1, 2, 8), "f")
        beta = random.random((1, 1, 2), "f")
        linrec.gated_delta(
            q=q, k=k, v=v, beta=beta, qk_l2norm=True, state_in=state, state_out=state
        )
        try:
            linrec.gated_delta(q=q, k=k, v=v, beta=np.zeros((1, 1, 3 + seed), "f"))
        except linrec.ArgumentError as refusal:
            assert str(3 + seed) in str(refusal), "each thread has its own message"
    return state


class FreeThreaded(unittest.TestCase):
    def test_the_import_leaves_the_gil_off(self):
        self.assertFalse(sys._is_gil_enabled())

    def test_threads_get_what_they_would_alone(self):
        with ThreadPoolExecutor(8) as threads:
            together = list(threads.map(decode, range(16)))
        np.testing.assert_array_equal(together, [decode(seed) for seed in range(16)])


if __name__ == "__main__":
    unittest.main()
