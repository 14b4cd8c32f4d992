"""What `eval` and `tune` ask a model, and how they judge its answers."""
