"""Sizing a deployment: a language model that serves so many sequences of so many tokens."""
