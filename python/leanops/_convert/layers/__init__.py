"""What runs in place of the `forward` of torch's own dropout, attention and transformer layers."""
