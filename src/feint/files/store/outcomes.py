"""An outcome as the fields that its class declares. A result's rows go into blocks."""

from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from feint.core.arrays import rows_of
from feint.core.findings import Finding, coded
from feint.core.outcome import Cost, Outcome, stored_names
from feint.files.store import archive
from feint.files.store.archive import Part
from feint.search.concatenation import concatenate
from feint.search.privacy import NAMED_DOMAINS
from feint.search.result import Result
from feint.threats.norms import L0, NORMS, Threat
from feint.threats.space import block_spans
from feint.threats.tabular.columns import Column, Columns

Kind = TypeVar("Kind", bound=Outcome)

# Each name in the file, and the attribute of `Column` that it holds.
_RULES = {
    "kind": "kind",
    "moves": "moves",
    "low": "low",
    "high": "high",
    "scale": "scale",
    "cost": "cost",
    "group": "group",
    "optional": "optional",
}


def write_outcome(path: Path, kind: str, outcome: Outcome) -> None:
    run = {name: getattr(outcome, own) for own, name in stored_names(outcome).items()}
    run |= {
        "findings": outcome.findings,
        "finding_codes": [coded(finding).code for finding in outcome.findings],
        "cost": outcome.cost.to_json(),
        "settings": outcome.settings,
    }
    if not isinstance(outcome, Result):
        archive.write(path, kind, run, [])
        return
    names = [item.metadata["stored"] for item in fields(outcome) if item.metadata.get("per_sample")]
    columns, details = {name: run.pop(name) for name in names}, run.pop("details")
    run |= {"samples": len(outcome), "threat": _threat_fields(outcome.threat)}
    shape = (len(outcome),) if outcome.adversarial is None else outcome.adversarial.shape
    blocks = (
        _rows(columns, span) | {"details": _rows(details, span)} for span in block_spans(shape)
    )
    archive.write(path, kind, run, blocks)


def read_outcome(path: Path, kind: type[Kind]) -> Kind:
    """The caller names the class, so the store knows no topic."""
    with archive.reading(path) as (_, run, blocks):
        pairs = zip(run["finding_codes"], run["findings"], strict=True)
        common = {
            "findings": [Finding(code, text) for code, text in pairs],
            "cost": Cost(**_attributes(Cost, run["cost"])),
            "settings": run["settings"],
        }
        if not issubclass(kind, Result):
            unstored = {item.name for item in fields(kind)} - stored_names(kind).keys()
            values: Part = dict.fromkeys(unstored) | _attributes(kind, run) | common
            return kind(**values)
        if not 0 < run["samples"] <= path.stat().st_size:
            raise ValueError("its count of samples is impossible")
        run["threat"] = _threat(run["threat"])
        parts: Iterator[Result] = (
            kind(**_attributes(kind, run | part), **common) for part in blocks
        )
        result: Any = concatenate(parts, run["samples"])
        if len(result) != run["samples"]:
            raise ValueError(f"it holds {len(result)} of {run['samples']} samples")
        return replace(result, cost=common["cost"])


def _attributes(kind: type, part: Part) -> dict[str, Any]:
    """A field that an older file lacks is left to its default."""
    return {own: part[name] for own, name in stored_names(kind).items() if name in part}


def _rows(columns: Part, span: slice) -> Part:
    return {name: None if rows is None else rows_of(rows, span) for name, rows in columns.items()}


def _threat_fields(threat: Threat) -> Part:
    domain = NAMED_DOMAINS.get(type(threat.domain), threat.domain)
    if isinstance(domain, Columns):
        import pandas as pd

        # Names and categories can be of any type that a frame holds.
        names = pd.DataFrame(columns=[column.name for column in domain.columns], dtype=float)
        domain = {"names": names, "columns": list(map(_column_fields, domain.columns))}
    part = {"norm": threat.name, "eps": threat.eps, "domain": domain, "mask": threat.mask}
    return part | {"pixels": threat.pixels} if isinstance(threat, L0) else part


def _threat(part: Part) -> Threat:
    domain = part["domain"]
    if isinstance(domain, dict):
        pairs = zip(domain["names"].columns.tolist(), domain["columns"], strict=True)
        domain = Columns(tuple(_column(name, rules) for name, rules in pairs))
    elif isinstance(domain, str):
        domain = {name: own() for own, name in NAMED_DOMAINS.items()}[domain]
    if "pixels" in part:
        return L0(part["eps"], domain=domain, mask=part["mask"], pixels=part["pixels"])
    return NORMS[part["norm"]](part["eps"], domain=domain, mask=part["mask"])


def _column_fields(column: Column) -> Part:
    import pandas as pd

    listed = pd.DataFrame({"values": pd.Series(column.categories)}) if column.categories else None
    rules = {name: getattr(column, own) for name, own in _RULES.items()}
    return rules | {"stated": column.stated, "categories": listed}


def _column(name: Any, part: Part) -> Column:
    listed = () if part["categories"] is None else part["categories"]["values"].tolist()
    rules = {own: part[name] for name, own in _RULES.items()}
    return Column(name, stated=tuple(part["stated"]), categories=tuple(listed), **rules)
