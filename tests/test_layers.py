"""The shape of the source: who may import whom, and who may write to what."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import feint

SOURCE = Path(feint.__file__).parent
LAYERS = [
    {"errors", "core"},
    {"threats"},
    {"models"},
    {"search"},
    {"certify"},
    {"files"},
    {"attacks"},
    {"evaluation"},
    {"autodiff", "transfer", "poison", "physical"},
    {"report"},
    {"api"},
    {"cli"},
    {"__main__"},
]
LAYER_OF = {name: place for place, names in enumerate(LAYERS) for name in names}


def module_of(path):
    parts = path.relative_to(SOURCE.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


FILES = {module_of(path): path for path in SOURCE.rglob("*.py")}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in FILES.items()}


def home_of(name):
    """The module that a dotted name lies in. A lazy name lies where it is defined."""
    parts = name.split(".")
    if parts[0] != "feint":
        return None
    if len(parts) > 1 and parts[1] in feint.__all__ and f"feint.{parts[1]}" not in FILES:
        return getattr(feint, parts[1]).__module__
    return next(head for k in range(len(parts), 0, -1) if (head := ".".join(parts[:k])) in FILES)


def imports_of(tree, package):
    """Feint's modules that a tree reaches, in any form and at any depth."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "feint":
            names.append(f"feint.{node.attr}")
        elif isinstance(node, ast.Call) and node.args:
            called = ast.unparse(node.func).rpartition(".")[2]
            first = node.args[0]
            if called == "getattr" and getattr(first, "id", None) == "feint":
                names.append("feint.api")  # It may be any public name.
            elif called in ("import_module", "__import__"):
                if isinstance(first, ast.Constant):
                    names.append(resolve_name(first.value, package))
                elif "feint" in ast.unparse(first) or len(node.args) > 1:
                    names.append("feint.cli")  # It may be any module.
    return {home for name in names if (home := home_of(name))}


def package_of(module):
    return module if FILES[module].stem == "__init__" else module.rpartition(".")[0]


# The package's own file holds only the version and the lazy names, which `home_of` sees through.
GRAPH = {
    module: imports_of(tree, package_of(module)) - {module, "feint"}
    for module, tree in TREES.items()
    if module != "feint"
}


@pytest.mark.parametrize(
    ("code", "reached"),
    [
        ("import feint.cli.demo as demo", "feint.cli.demo"),
        ("from feint.cli import demo", "feint.cli.demo"),
        ("from feint import evaluate", "feint.api"),
        ("from feint import poison", "feint.poison"),
        ("from ..api import evaluate", "feint.api"),
        ("def f():\n    if TYPE_CHECKING:\n        from feint.api import *", "feint.api"),
        ("import feint\nfeint.evaluate()", "feint.api"),
        ("importlib.import_module('feint.api')", "feint.api"),
        ("import_module('..api', __package__)", "feint.api"),
        ("import_module(f'feint.{topic}')", "feint.cli"),
        ("getattr(feint, name)", "feint.api"),
    ],
)
def test_every_form_of_import_is_seen(code, reached):
    assert reached in imports_of(ast.parse(code), "feint.core")


def test_a_module_imports_only_from_its_own_package_and_the_layers_below():
    def allowed(module, other):
        own, theirs = module.split(".")[1], other.split(".")[1]
        return own == theirs or LAYER_OF[theirs] < LAYER_OF[own] or not LAYER_OF[theirs]

    assert [(one, other) for one in GRAPH for other in GRAPH[one] if not allowed(one, other)] == []


def test_no_files_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def written_by(tree):
    """What a tree assigns to, or changes in place, without any indexing."""
    for node in ast.walk(tree):
        target = None
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            in_place = node.func.attr.endswith("_") and not node.func.attr.endswith("__")
            target = node.func.value if in_place else None
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Attribute):
            yield target


def writes_to_a_judge(tree):
    return [
        ast.unparse(target)
        for target in written_by(tree)
        if ast.unparse(target.value).endswith("judge")
    ]


def test_only_the_judge_writes_its_state():
    code = (
        "judge.open &= a; search.judge.size[rows] = 0; self._judge.found.zero_(); judge.size.min()"
    )
    assert len(writes_to_a_judge(ast.parse(code))) == 3
    others = {module: tree for module, tree in TREES.items() if module != "feint.search.judge"}
    assert [write for tree in others.values() for write in writes_to_a_judge(tree)] == []
