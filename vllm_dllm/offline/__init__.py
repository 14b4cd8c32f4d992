"""An engine in the caller's own process, for the commands and the benchmark."""
