"""Work on the kept rows only, a chunk at a time: `masked_map`, and what the head shares with it."""
