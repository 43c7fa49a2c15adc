import inspect
import operator
import re
from pathlib import Path

import pytest

import castwise

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {
    f"{page.stem}-{number}": snippet
    for page in PAGES
    for number, snippet in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manuals_snippets_hold(name, tmp_path, monkeypatch, temporary_rules):
    monkeypatch.chdir(tmp_path)
    assert "assert " in SNIPPETS[name]
    exec(SNIPPETS[name], {})


def test_the_reference_has_every_public_name_with_its_signature():
    page = (ROOT / "docs/python.md").read_text()
    names = {*castwise.__all__, "nn.Linear4bit", "testing.check_autocast"} - {"nn", "testing"}
    for name in names:
        public, entry = operator.attrgetter(name)(castwise), name
        if inspect.isfunction(public) or name == "nn.Linear4bit":
            signature = inspect.signature(public)
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
            entry += str(inspect.Signature(bare)).replace("'", '"')
        assert f"\n| `{entry}` |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
