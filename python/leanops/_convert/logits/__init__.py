"""Logits that are computed only if something other than a loss reads them."""
