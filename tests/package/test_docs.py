"""The code in the manual runs, and prints what the manual says."""

import doctest
import re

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


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_the_links_that_mkdocs_does_not_see_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (ROOT / page).read_text(encoding="utf-8")):
        assert (ROOT / path).is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(encoding="utf-8"), re.M)
            assert anchor in ["-".join(re.findall(r"[\w-]+", heading.lower())) for heading in headings], path


@pytest.mark.parametrize("page", ["index", "contributing", "kernels", "new-statistic"])
def test_the_files_that_a_page_names_exist(page):
    files = [path.as_posix() for name in ("torch_pccc", "tests", "examples") for path in (ROOT / name).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")):
        assert any(file.endswith(f"/{name}") for file in files), name
