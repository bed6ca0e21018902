"""Single ops, beside a device copy and their peers."""
