"""Times leanops beside a device copy and its peers. See docs/benchmarks.md."""
