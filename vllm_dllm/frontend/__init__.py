"""All that runs before the engine or beside it: start-up, admission, the server, the patches."""
