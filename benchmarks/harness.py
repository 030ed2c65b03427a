"""Settings, timing and tables. It does not import Feint, so that a worker can choose whose."""

import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import torch

CACHE = Path(__file__).parent / ".cache"
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"

# Each topic is the function of its name in this module. It takes a `Run` and yields `Table`s.
TOPICS = {
    "evaluation": "evaluation",
    "against": "evaluation",
    "strength": "evaluation",
    "smallest": "attacks",
    "curve": "attacks",
    "named": "attacks",
    "hop-skip-jump": "attacks",
    "classical": "classical",
    "trees": "classical",
    "transfer": "transfer",
    "transfer-long": "transfer",
    "substitute": "transfer",
    "poison-svm": "poison",
    "teaching": "poison",
    "collision": "poison",
    "stickers": "physical",
    "onnx": "tools",
    "command": "tools",
    "scale": "tools",
    "autodiff": "tools",
}


@dataclass(frozen=True)
class Run:
    """The command's options."""

    folder: Path
    size: float
    only: str
    seeds: int
    device: str
    baseline: Path | None
    all_peers: bool
    cache: Path

    def count(self, samples, least=1):
        return max(least, round(self.size * samples))

    def cases(self, cases):
        """Those whose first field holds the text of --only."""
        return [case for case in cases if self.only in case[0]]


class Table:
    """A Markdown table that prints each row as it comes.

    Attributes:
        name: That of its markers in the page.
        headline: Its line at the top of the page, if it has one.
    """

    def __init__(self, name, *columns):
        self.name, self.headline, self.lines, self._width = name, None, [], len(columns)
        print()
        self.add(*columns)
        self.add(*["---"] * len(columns))

    def add(self, *cells):
        cells = [*cells, *[""] * (self._width - len(cells))]
        self.lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(self.lines[-1], flush=True)


def run_topic(topic, run):
    """The text for each pair of markers that the topic fills."""
    measure = getattr(import_module(f"benchmarks.{TOPICS[topic]}"), topic.replace("-", "_"))
    resized = ""
    if (run.size, run.seeds) != (1, 3):
        resized = f" (with `--size {run.size:g} --seeds {run.seeds}`)"
    caption, blocks = f"*{hardware(run.device)}{resized}.*", {}
    for table in measure(run):
        blocks[table.name] = "\n".join(["", *table.lines, "", caption, ""])
        print(f"\n{caption}")
        if table.headline:
            blocks[f"{table.name} headline"] = table.headline + resized
            print(table.headline + resized)
    return blocks


def write(blocks, page=PAGE):
    """Replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, start, rest = text.partition(f"<!-- {name} -->")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            raise ValueError(f"{page} has no markers for {name!r}.")
        text = before + start + block + end + after
    page.write_text(text, encoding="utf-8")


def hardware(device):
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    processor = named[1] if named else platform.processor()
    half = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    return (
        f"{processor}, {torch.backends.cpu.get_cpu_capability()} {half} bfloat16, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}"
    )


def timed(call, *arguments, **options):
    """The call's value and its seconds, with the GPU's queue empty at both ends."""
    start = _now()
    value = call(*arguments, **options)
    return value, _now() - start


def _now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def new_process():
    return ProcessPoolExecutor(1, get_context("spawn"))


def in_new_process(call, *arguments):
    """The call's value, free of whatever earlier calls did to the allocator and its caches."""
    with new_process() as process:
        return process.submit(call, *arguments).result()
