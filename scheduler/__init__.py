"""Windows, and the scheduler that hands them out."""
