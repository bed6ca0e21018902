"""Fused forms of torch's own attention and transformer layers, which must script and so are not captured."""
