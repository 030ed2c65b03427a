"""Runs benchmarks and prints their tables as Markdown."""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks.harness import CACHE, PAGE, TOPICS, Run, in_new_process, run_topic, timed, write


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("topics", nargs="+", choices=["all", *TOPICS], metavar="TOPIC", help="%(choices)s")
    add("--folder", type=Path, required=True, help="holds models/ and data/")
    add("--write", action="store_true", help=f"rewrite the tables in docs/{PAGE.name}")
    add("--size", type=float, default=1.0, help="a factor on the numbers of samples")
    add("--only", default="", help="run the cases whose name holds this text")
    add("--seeds", type=int, default=3, help="for topics that repeat their runs")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="for evaluation")
    add("--baseline", type=Path, help="another checkout of Feint, for against")
    add("--all-peers", action="store_true", help="for smallest")
    add("--cache", type=Path, default=CACHE, help="where trained models are kept")
    options = parser.parse_args(arguments)

    if options.device != "cpu" and options.topics != ["evaluation"]:
        parser.error("Only evaluation takes --device.")
    if "all" in options.topics:
        left_out = {"transfer-long"} if options.baseline else {"transfer-long", "against"}
        options.topics = [name for name in TOPICS if name not in left_out or name in options.topics]
    if "against" in options.topics and not (
        options.baseline and (options.baseline / "src" / "feint").is_dir()
    ):
        parser.error("against needs --baseline, a checkout that holds src/feint.")
    if not all((options.folder / part).is_dir() for part in ("models", "data")):
        parser.error(f"{options.folder} must hold models/ and data/.")
    if options.write and options.only:
        parser.error("--write with --only would drop the other cases from the page.")
    if options.size <= 0 or options.seeds < 1:
        parser.error("--size and --seeds must be positive.")
    return options


def main(arguments=None):
    settings = vars(parse(arguments))
    topics, rewrite = settings.pop("topics"), settings.pop("write")
    failed = []
    for topic in topics:
        print(f"## {topic}", flush=True)
        try:
            blocks, seconds = timed(in_new_process, run_topic, topic, Run(**settings))
        except Exception:  # One missing peer should not cost the other topics their run.
            traceback.print_exc()
            failed.append(topic)
            continue
        if rewrite:
            write(blocks)
        print(f"{topic} took {seconds:.0f} s.\n", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
