"""A `Result` as a run and its blocks."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from feint.core.arrays import rows_of
from feint.errors import InputError
from feint.files.store import archive
from feint.search.privacy import Withheld
from feint.search.result import PER_SAMPLE, Cost, Result, concatenate
from feint.threats.norms import NORMS, Pixels, Threat
from feint.threats.space import block_spans
from feint.threats.tabular.columns import Column, Columns

NAMED_DOMAINS: dict[type, Any] = {Pixels: "pixels", Withheld: "withheld"}


def write_result(path: Path, kind: str, result: Result) -> None:
    run = {
        "samples": len(result),
        "threat": _threat_fields(result.threat),
        "classes": result.classes,
        "cost": asdict(result.cost),
        "findings": result.findings,
        "settings": result.settings,
        "originals": result.originals,
    }
    archive.write(path, kind, run, _blocks(result))


def read_result(path: Path) -> tuple[str, Result]:
    """The kind of run, and its result."""
    with archive.reading(path) as (kind, run, blocks):
        shared = {"threat": _threat(run["threat"]), "classes": run["classes"]}
        shared |= {"findings": run["findings"], "settings": run["settings"]}
        if not 0 < run["samples"] <= path.stat().st_size:
            raise ValueError("its count of samples is impossible")
        parts = (Result(**block, **shared, cost=Cost()) for block in blocks)
        result = replace(
            concatenate(parts, run["samples"]),
            cost=Cost(**run["cost"]),
            originals=run.get("originals"),
        )
        if len(result) != run["samples"]:
            raise InputError(
                f"{path} is damaged: it holds {len(result)} of {run['samples']} samples."
            )
        return kind, result


def _blocks(result: Result) -> Iterator[archive.Part]:
    shape = (len(result),) if result.adversarial is None else result.adversarial.shape
    for span in block_spans(shape):
        columns = {name: getattr(result, name) for name in PER_SAMPLE}
        block = {
            name: None if values is None else rows_of(values, span)
            for name, values in columns.items()
        }
        yield block | {"details": {name: values[span] for name, values in result.details.items()}}


def _threat_fields(threat: Threat) -> dict[str, Any]:
    domain = NAMED_DOMAINS.get(type(threat.domain), threat.domain)
    if isinstance(domain, Columns):
        import pandas as pd

        # Names and categories can be of any type that a frame holds.
        names = pd.DataFrame(columns=[column.name for column in domain.columns])
        rules = [
            vars(column) | {"name": None, "categories": _in_frame(column.categories)}
            for column in domain.columns
        ]
        domain = {"names": names, "columns": rules}
    return vars(threat) | {"norm": threat.name, "domain": domain}


def _in_frame(values: tuple[Any, ...]) -> Any:
    import pandas as pd

    return pd.DataFrame({"values": pd.Series(values)}) if values else None


def _threat(fields: dict[str, Any]) -> Threat:
    kind, domain = NORMS[fields.pop("norm")], fields.pop("domain")
    if isinstance(domain, dict):
        pairs = zip(domain["names"].columns.tolist(), domain["columns"], strict=True)
        domain = Columns(tuple(_column(name, rules) for name, rules in pairs))
    elif isinstance(domain, str):
        domain = {name: own() for own, name in NAMED_DOMAINS.items()}[domain]
    return kind(**fields, domain=domain)


def _column(name: Any, rules: dict[str, Any]) -> Column:
    listed = () if rules["categories"] is None else rules["categories"]["values"].tolist()
    rules.update(name=name, categories=tuple(listed), stated=tuple(rules["stated"]))
    return Column(**rules)
