"""Import paths that a release documented, and whose code has since moved."""
