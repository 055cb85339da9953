"""The Open Inference Protocol (KServe v2), in which each loss is a model: what it means on any transport."""
