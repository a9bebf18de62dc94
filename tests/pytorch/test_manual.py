"""The parts of the manual that need PyTorch are true."""

import pytest
import test_docs as docs
import test_public_names as names

PAGES = [page for page in docs.PAGES if docs.script_of(page, with_torch=True) != docs.script_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path):
    docs.run_page(page, tmp_path, with_torch=True)


def test_the_reference_agrees_with_the_module():
    names.test_the_reference_agrees_with_the_module("glassine.pytorch")
