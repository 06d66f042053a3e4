"""A model's code, compiled in batches and joined."""

import tilewright as tw
from tests.driver.networks import assert_runs_like_the_reference, transformer
from tilewright.codegen import objects
from tilewright.runtime.elf import ObjectFile


def test_each_function_may_have_a_batch_of_its_own(monkeypatch):
    monkeypatch.setattr(objects, "BATCH_CHARACTERS", 1)
    model, feeds = transformer()
    compiled = tw.compile(model, threads=2)
    assert_runs_like_the_reference(compiled, model, feeds)
    code = ObjectFile(compiled.module.pieces[compiled.info.code].tobytes())
    assert [code.name(section) for section in code.sections].count(".text") > 3
    assert sorted(code.exports()) == ["tw.entry.plan", "tw.entry.run"]
