"""One file a family. Each is imported when `convert` first meets that family, and lists its rules in `RULES`."""

from leanops._convert import old_pickles

old_pickles.add_modules(__name__)
