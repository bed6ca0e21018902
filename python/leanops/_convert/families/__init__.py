"""One file a family. Each is imported when `convert` first meets that family, and lists its rules in `RULES`."""
