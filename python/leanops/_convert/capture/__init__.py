"""Captures each block's `forward` as a graph, and decides for each call whether that graph may run."""
