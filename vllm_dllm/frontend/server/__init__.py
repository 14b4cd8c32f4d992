"""An HTTP request's way: the gate, its arrival, its submission, and what its reply gains."""
