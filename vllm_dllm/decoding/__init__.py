"""The decoding keys of a family, a server, an alias and a request, and how they combine."""
