"""The published families: their declarations, config files and weight names."""
