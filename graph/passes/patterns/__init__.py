"""What `compile()` recognises in a graph, each pattern beside the op that replaces it."""
