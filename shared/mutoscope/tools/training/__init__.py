"""Makes the built-in weights. Serving imports none of it."""
