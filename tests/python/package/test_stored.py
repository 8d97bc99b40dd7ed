"""What users stored with a release through Python still opens, and means the same."""

from pathlib import Path

import pytest
import torch

import linrec.torch_library  # noqa: F401
from formulas import close
from stored_program import Layers, inputs

PROMISES = Path(__file__).parents[2] / "promises"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote the archive")
def test_program_exported_by_the_first_release():
    program = torch.export.load(PROMISES / "program-0.1.pt2").module()
    stored, current = inputs(), inputs()
    for got, want in zip(program(*stored), Layers()(*current), strict=True):
        close(got, want)
    close(stored[2], current[2])
    assert not torch.equal(stored[2], inputs()[2])
