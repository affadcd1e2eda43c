import re

from tests.processes import CHECKOUT
from tests.real_table import FAULTS, UNSEEN

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("bugs/**/README.md")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_of_the_manual_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_manual_has_the_reason_for_each_fault_that_a_real_run_may_miss():
    page = (CHECKOUT / "docs/checks.md").read_text()
    for reason, names in UNSEEN.items():
        assert f"\n| {reason}" in page and set(names) <= set(FAULTS), reason
