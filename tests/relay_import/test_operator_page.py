import runpy


def test_the_table_of_operators_is_current(request):
    generator = runpy.run_path(str(request.config.rootpath / "docs" / "make_operators.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/make_operators.py"
