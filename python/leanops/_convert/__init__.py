"""`convert` and its companions. `dropout` decides what a model computes; the other packages decide only how fast."""
