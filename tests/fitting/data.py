"""Features as the engine takes them."""


def csr(matrix):
    parts = {"indptr": matrix.indptr, "indices": matrix.indices, "values": matrix.data}
    return {f"features.{name}": it for name, it in parts.items()} | {"n_features": matrix.shape[1]}
