"""Logits that are never computed, and the search for them in a model that returns logits.

formula      what such logits stand for, and the operations that keep that form
logits       `LazyLogits`, the public face of a formula
transform    `lazy_logits`
tracing      traces a model, picks its logits, and runs the rest
search       goes back from the logits to the head's matmul, and plans a formula
weights      goes on from that matmul to the weight as it is stored
plan         what a search returns
program      a jaxpr and its nested calls: where a value comes from, and running part of it
shardings    what explicit mesh axes need of all these
nnx_state    lets the model change its Flax NNX variables while it is traced
"""
