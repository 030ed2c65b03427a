"""Sparse matrices as their compressed rows."""

from typing import Any


def pack(matrix: Any) -> dict[str, Any]:
    from scipy import sparse

    rows = matrix.tocsr()
    parts = {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    return parts | {"shape": list(rows.shape), "is_array": isinstance(rows, sparse.sparray)}


def unpack(packed: dict[str, Any]) -> Any:
    from scipy import sparse

    kind = sparse.csr_array if packed["is_array"] else sparse.csr_matrix
    matrix = kind((packed["data"], packed["indices"], packed["indptr"]), tuple(packed["shape"]))
    # SciPy's own code trusts the indices, and a damaged one would crash it.
    matrix.check_format(full_check=True)
    return matrix
