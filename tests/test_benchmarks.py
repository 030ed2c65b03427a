"""The benchmarks' page can take every table that the command makes."""

import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return import_module("benchmarks.harness")


def test_writing_replaces_only_what_is_between_the_markers(harness, tmp_path):
    page = tmp_path / "page.md"
    text = "| <!-- a headline -->old<!-- end --> |\n<!-- a -->old<!-- end -->\nprose"
    page.write_text(text)
    with pytest.raises(ValueError, match="no markers for 'b'"):
        harness.write({"a": "new", "b": "new"}, page)
    assert page.read_text() == text
    harness.write({"a": r"\1"}, page)
    assert page.read_text() == text.replace("a -->old", r"a -->\1")


def test_the_page_has_every_topic_and_the_markers_of_every_table(harness):
    page = harness.PAGE.read_text(encoding="utf-8")
    for topic, module in harness.TOPICS.items():
        source = (ROOT / "benchmarks" / f"{module}.py").read_text(encoding="utf-8")
        assert f"\ndef {topic.replace('-', '_')}(run)" in source
        assert f"python -m benchmarks {topic} " in page
        names = re.findall(
            r'(?:Table\(\s*|_rates\(run, |_in_turns\(run, old, new, )"(.+?)"', source
        )
        assert names and all(page.count(f"<!-- {name} -->") == 1 for name in names)
