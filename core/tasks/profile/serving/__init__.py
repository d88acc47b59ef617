"""Sizing a deployment: a language model served at a given concurrency and context length."""
