"""`skip_padding` at run time: which calls of a block run on its real rows alone."""
