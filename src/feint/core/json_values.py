"""Values as strict JSON."""

import math
from typing import Any

import numpy as np

SCHEMA = 1


def plain(value: Any) -> Any:
    """Strict JSON values. NaN and infinity become null, and a frame becomes a list of rows."""
    if hasattr(value, "columns"):
        value = value.reset_index(allow_duplicates=True).to_dict("records")
    if hasattr(value, "tolist"):
        value = np.asarray(value).tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
