"""XGBoost's and LightGBM's own files."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from feint.errors import InputError
from feint.files.models.opened import Opened, described, need, reading

_STOPPED_EARLY = (
    "The model was trained with early stopping, so Feint uses its first {rounds} rounds, as "
    "XGBClassifier does."
)
_UNSAVED = "Save the model with its save_model method, and pass that file."


def open_xgboost(path: Path, *, is_binary: bool) -> Opened:
    with reading(path, "an XGBoost model"):
        content = path.read_bytes()
        if not is_binary:
            # XGBoost's own parser takes neither byte order marks nor leading blanks.
            document = json.loads(content)
            if "gradient_booster" not in document.get("learner", ()):
                raise InputError(f"{path} is JSON, but no model that XGBoost saved. {_UNSAVED}")
            content = json.dumps(document, ensure_ascii=False).encode()
        xgboost = need("xgboost", "boosting")
        model = booster = xgboost.Booster(model_file=bytearray(content))
        findings: tuple[str, ...] = ()
        # The classifier has rules of its own: where to stop, and where to cut a raw score.
        if json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type") == "classifier":
            model = xgboost.XGBClassifier()
            model.load_model(bytearray(content))
            rounds = int(booster.attr("best_iteration") or sys.maxsize) + 1
            if rounds < booster.num_boosted_rounds():
                findings = (_STOPPED_EARLY.format(rounds=rounds),)
        return replace(described(model, findings), shape=(booster.num_features(),))


def open_lightgbm(path: Path) -> Opened:
    with reading(path, "a LightGBM model"):
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        lines = [line.strip(" \t") for line in re.split("\r\n?|\n", text.strip())]
        if "end of trees" not in lines:
            raise InputError(f"{path} is a LightGBM model that is cut short or damaged. {_UNSAVED}")
        # Given byte offsets, LightGBM ends the whole process if an editor has shifted them.
        kept = (line for line in lines if not line.startswith("tree_sizes="))
        booster = need("lightgbm", "boosting").Booster(model_str="\n".join(kept) + "\n")
        return replace(described(booster), shape=(booster.num_feature(),))
