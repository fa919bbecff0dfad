import re

import pytest

import hf_icv
from tests.docs.pages import run_pages
from tests.support.hub import ROOT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")]
}


@pytest.mark.slow
def test_every_snippet_and_command_runs(tmp_path):
    output = run_pages([page for page in PAGES if "model_cards" not in page], tmp_path)
    assert output.count("ran a snippet") == sum(text.count("```python") for text in PAGES.values()) > 0
    assert "ran a command of docs/command-line.md" in output


def test_links_outside_the_manual_lead_somewhere():
    """MkDocs checks those in docs/."""
    for page, text in PAGES.items():
        if page.startswith("docs/"):
            continue
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], (
                    page,
                    anchor,
                )


def test_the_reference_shows_every_public_name():
    reference = "".join(path.read_text() for path in [ROOT / "docs/reference.md", *ROOT.glob("docs/reference/*.md")])
    assert set(re.findall(r"^::: hf_icv\.(\w+)$", reference, re.M)) == set(hf_icv.__all__)
