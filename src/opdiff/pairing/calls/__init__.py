"""Pairing two runs of a framework call by call, where names and call numbers may differ."""
