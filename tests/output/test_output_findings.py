"""Every finding in the source has a code, and the manual lists exactly those codes."""

import ast
import re
from pathlib import Path

import pytest

import feint

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("reports.md", "data-files.md", "model-files.md", "poisoning.md")
TREES = {path: ast.parse(path.read_text()) for path in Path(feint.__file__).parent.rglob("*.py")}
HOLDERS = ("findings", "notes")


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def code_of(node):
    """The code in `Finding("code", text)`, or in a reader's `note("code", text)`."""
    if isinstance(node, ast.Call) and name_of(node.func) in ("Finding", "note"):
        match node.args:
            case [ast.Constant(value=str(code)), _]:
                return code
    return None


def added_findings(node):
    """The expressions that a statement or call adds to findings."""
    match node:
        case ast.Call(func=ast.Attribute(value=holder, attr="append" | "extend" | "add")):
            return node.args if name_of(holder).lstrip("_") in HOLDERS else []
        case ast.Call(func=func) if name_of(func).lstrip("_") == "note" and len(node.args) == 1:
            return node.args
        case ast.keyword(arg=name, value=value) if name in HOLDERS:
            return [value]
        case ast.Assign(targets=[holder]) | ast.AugAssign(target=holder) | ast.AnnAssign(holder):
            return [node.value] if name_of(holder).lstrip("_") in HOLDERS else []
    return []


def is_bare(node, texts):
    """Whether the expression is or lists plain text. `texts` are constants that hold some."""
    match node:
        case ast.Constant(value=str()) | ast.JoinedStr():
            return True
        case ast.Name(id=name):
            return name in texts
        case ast.Call(func=ast.Attribute(value=text, attr="format")) | ast.ListComp(elt=text):
            return is_bare(text, texts)
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return any(is_bare(part, texts) for part in parts)
        case ast.BinOp(left=left, right=right) | ast.IfExp(body=left, orelse=right):
            return is_bare(left, texts) or is_bare(right, texts)
    return False


def bare_findings(tree):
    constants = [node for node in tree.body if isinstance(node, ast.Assign)]
    texts = {name_of(node.targets[0]) for node in constants if is_bare(node.value, ())}
    added = (value for node in ast.walk(tree) for value in added_findings(node))
    return [value.lineno for value in added if is_bare(value, texts)]


def test_the_manual_lists_the_codes_of_the_source():
    made = {code_of(node) for tree in TREES.values() for node in ast.walk(tree)} - {None}
    text = "\n".join((DOCS / page).read_text() for page in PAGES)
    tables = "".join(re.findall(r"^\| \[?Code\b.*\n((?:\|.*\n)+)", text, re.MULTILINE))
    first_cells = " ".join(row.split("|")[1] for row in tables.splitlines())
    assert made == set(re.findall(r"`([a-z0-9_]+)`", first_cells))


def test_no_plain_text_is_added_as_a_finding():
    assert not {path: lines for path, tree in TREES.items() if (lines := bare_findings(tree))}


@pytest.mark.parametrize(
    "source",
    [
        "search.findings.append('Plain.')",
        "call.note(f'Victim: {note}')",
        "LOST = '{count} were lost.'\nnotes += [LOST.format(count=1)]",
        "Result(findings=[FINDING + ' And more.'])",
    ],
)
def test_that_check_sees_plain_text(source):
    assert bare_findings(ast.parse(source))
