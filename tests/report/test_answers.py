"""The pages of `show` and `diff`, in a real browser."""

import torch

from repro_loader.history.events import Value
from repro_loader.questions.changes import Change
from repro_loader.questions.comparing import Difference
from repro_loader.questions.showing import Sample, Shown
from repro_loader.recording.contents import rows_of

MARKUP = "<script>document.title = 1</script><b>&amp;"


def test_samples_are_shown_as_text_and_as_pictures(show):
    (contents,) = rows_of({"image": torch.rand(1, 3, 200, 100), MARKUP: [MARKUP]}, None)
    contents["ids"] = Value("", [(" a", False), (f" {MARKUP}", True), (" c", True)])
    page = show(Shown(MARKUP, [MARKUP], "one", [Sample(3, 0, 1, 7, files=[MARKUP], contents=contents)]).to_html())
    assert page.count("script, b") == 0
    assert page.texts(".sample h2") == ["step 3, epoch 0, rank 1: sample 7"]
    assert page.texts("mark") == [f"{MARKUP} c"]
    assert page.texts("dd").count(MARKUP) == 2
    assert page.run("return [...document.images].map(each => [each.naturalHeight, each.naturalWidth])") == [[67, 34]]


def test_a_change_is_shown_with_its_example(show):
    page = show(Difference("train.py", [], "HEAD", [Change("changed", MARKUP, 5, 2, MARKUP, "1")], "").to_html())
    assert page.count("script, b") == 0
    assert page.texts("dd")[1:] == [MARKUP, "1"]
    assert "5 of the samples differ in field" in page.texts("h2")[0]
