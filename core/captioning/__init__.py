"""Captioning: the task, its decoding loops and the contract for vision-language families."""
