"""The demo, the docs and the public names."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import feint

ROOT = Path(__file__).parent.parent


def run(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)


def test_the_demo_shows_that_adversarial_training_helps(tmp_path):
    (tmp_path / "feint-demo.png").write_text("mine")
    done = run("-m", "feint", "demo", cwd=tmp_path)
    ordinary, hardened = map(float, re.findall(r"at most ([\d.]+)%", done.stdout))
    assert done.returncode == 0 and ordinary < 20 and hardened > 50
    assert (tmp_path / "feint-demo.png").read_text() == "mine"
    with Image.open(tmp_path / "feint-demo-2.png") as picture:
        assert min(picture.size) > 500

    refused = run("-m", "feint", "demo", "--out", "feint-demo.png", cwd=tmp_path)
    assert refused.returncode == 2 and "already exists" in refused.stderr


def test_importing_the_package_and_its_command_is_lazy():
    assert run("-c", "import sys, feint.cli; print('torch' in sys.modules)").stdout == "False\n"


def test_every_public_name_exists():
    assert all(
        hasattr(module, name) for module in (feint, feint.attacks) for name in module.__all__
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name
)
def test_the_docs_examples_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
