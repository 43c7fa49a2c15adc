import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SNIPPETS = {
    f"{page.stem}-{number}": snippet
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, snippet in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manuals_snippets_hold(name, tmp_path, monkeypatch, temporary_rules):
    monkeypatch.chdir(tmp_path)
    assert "assert " in SNIPPETS[name]
    exec(SNIPPETS[name], {})
