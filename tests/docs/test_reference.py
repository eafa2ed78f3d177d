"""The reference pages say what the code does."""

import re

import pytest

from busload import BusloadError
from busload.producers.gateway.http.errors import status_of
from scripts.reference.pages import PAGES, regenerated
from tests.docs.pages import name_of
from tests.support.processes import ROOT

ERRORS = (ROOT / "docs/reference/errors.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_generated_parts_are_current(page):
    assert page.read_text(encoding="utf-8") == regenerated(page), "run `make docs`"


def test_each_error_code_has_the_status_that_the_gateway_gives_it():
    rows = re.findall(r"^\| (`.*`) \| (\d{3}) \|", ERRORS, re.MULTILINE)
    shown = {code: int(status) for codes, status in rows for code in re.findall(r"\w+", codes)}
    assert shown
    assert shown == {code: status_of(BusloadError("", code=code)) for code in shown}


def test_every_error_code_that_the_source_raises_is_explained():
    sources = (path for folder in ("src", "producers", "workers") for path in ROOT.glob(f"{folder}/**/*.py"))
    raised = {code for path in sources for code in re.findall(r'\bcode="(\w+)"', path.read_text("utf-8"))}
    assert raised
    assert {code for code in raised if f"`{code}`" not in ERRORS} == set()
