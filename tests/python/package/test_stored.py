"""What users stored with a release through Python still opens, and means the same."""

import pickle
from pathlib import Path

import pytest
import torch

import linrec.torch_library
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


def test_switch_in_a_pickled_model():
    """All that a model which was patched alone holds of linrec."""
    transformers = pytest.importorskip("transformers")
    stored = b"clinrec._transformers\nSwitch\n((Vmamba\nlI01\ntR."
    config = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    layer = transformers.MambaModel(config).layers[0].mixer
    layer._linrec = pickle.loads(stored)
    assert linrec.report_transformers(layer) == [("", True, None)]
