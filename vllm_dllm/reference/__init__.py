"""Plain loops that state what the engine must compute."""
