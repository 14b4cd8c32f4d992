"""The likelihood of given text, offline and on the server."""
