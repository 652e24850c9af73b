"""The tape, the backward pass, hooks and recomputation."""
