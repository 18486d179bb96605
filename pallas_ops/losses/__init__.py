"""The losses. A call goes down through these modules:

cross_entropy, log_probs, distillation   the entry points, which choose an objective
arguments, checks                        check the arguments, before `jit`
lazy/                                    `LazyLogits`, and the search for a model's head
reduction, batch                         turn them into `Targets`, and reduce the rows' values
autodiff                                 the backward rule
row_ops                                  sharding and `vmap`, for logits or for a head
head/                                    a head's loops and matmuls
objectives/                              what each loss computes from one device's logits
"""
