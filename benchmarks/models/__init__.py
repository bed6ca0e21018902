"""Whole steps of models, beside their peers."""
