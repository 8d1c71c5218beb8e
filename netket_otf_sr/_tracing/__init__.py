"""Reading and re-evaluating traced programs. Knows nothing of models or NetKet."""
