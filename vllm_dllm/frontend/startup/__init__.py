"""From a checkpoint and the operator's flags to the config of an engine."""
