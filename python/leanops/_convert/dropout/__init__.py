"""Sends the dropout functions that a module's own code calls to leanops' ops, by a function mode around that code."""
