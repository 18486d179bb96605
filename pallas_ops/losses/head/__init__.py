"""The language-model head: its matmuls, and the loops that never hold all of its logits."""
