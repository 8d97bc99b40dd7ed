"""Every Python example in the README and the docs runs, and prints what its comments say."""

import re
from pathlib import Path

import pytest

import linrec

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/compat.md", "docs/transformers.md"]
)
def test_examples(page, capsys):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    try:
        exec(code, {})
    finally:
        linrec.unpatch_transformers()
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised and capsys.readouterr().out.splitlines() == promised
