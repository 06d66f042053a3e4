import runpy


def test_the_reference_page_is_current(request):
    generator = runpy.run_path(str(request.config.rootpath / "docs" / "make_primitives.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/make_primitives.py"
