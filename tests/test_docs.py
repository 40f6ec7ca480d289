"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import jaxsparse

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {"__name__": __name__}
    exec(compile("\n".join(examples(page)), page, "exec"), names)
    assert "jaxsparse" in names


def test_links_lead_to_files():
    links = [(page, to) for page in PAGES for to in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *to) for page in PAGES for to in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())]
    assert links
    assert [
        link for link in links if link[2] not in anchors(link[0].parent / (link[1] or link[0].name))
    ] == []


def test_the_reference_has_every_public_name_and_signature():
    def written(name, value):
        if not inspect.isroutine(value):
            return f"`{name}"
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
        return f"`{name}{inspect.Signature(parameters)}`".replace("'", '"')

    names = {name: getattr(jaxsparse, name) for name in jaxsparse.__all__}
    names |= {f"nnx.{name}": getattr(jaxsparse.nnx, name) for name in jaxsparse.nnx.__all__}
    for cls in "SemiSparse", "BlockSparse", "CSR", "Panels", "AttentionMask":
        static = inspect.getmembers_static(
            names[cls], lambda member: isinstance(member, classmethod | staticmethod)
        )
        names |= {f"{cls}.{name}": getattr(names[cls], name) for name, _ in static if name[0] != "_"}
    text = (ROOT / "docs/api.md").read_text()
    assert [entry for entry in map(written, names, names.values()) if entry not in text] == []
