"""The FX side of `castwise.convert`."""
