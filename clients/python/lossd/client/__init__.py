"""The Python client.

`Client` and `AsyncClient` differ only in how they wait. Both stand on one blocking `Session`, which
holds the connections, retries, and runs on threads whatever its caller does not want to wait for.
"""
