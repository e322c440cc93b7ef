"""The code in the manual runs, and prints what the manual says."""

import doctest

import pytest

from programs import ROOT, blocks, check_readme_program

PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if blocks(page, "py(?:thon|con)")]


@pytest.mark.filterwarnings("ignore:The number of training batches", "ignore:Checkpoint directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_samples(page):
    names, runner = {"__name__": "__main__"}, doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    for code in blocks(page, "py(?:thon|con)"):
        if code.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert not runner.run(session, clear_globs=False).failed
            names = session.globs
        else:
            exec(compile(code, str(page), "exec"), names)


@pytest.mark.program
def test_the_readme_program_is_exact_on_two_ranks():
    check_readme_program()
