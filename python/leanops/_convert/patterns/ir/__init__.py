"""What patterns read a graph with, and the steps that they put in it."""
