"""The Open Inference Protocol (KServe v2), in which each loss is a model.

`models` and `inference` map the protocol onto calls. `rest_form` and `grpc_form` are its two wire formats,
and `rest_routes` and `grpc_methods` mount it beside lossd's own interfaces.
"""
