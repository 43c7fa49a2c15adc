import re
from pathlib import Path

import pytest

SNIPPETS = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/usage.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_the_manuals_snippets_hold(snippet):
    assert "assert " in snippet
    exec(snippet, {})
