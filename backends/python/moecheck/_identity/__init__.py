"""Makes sure that the kernel which a worker imports is the one that moecheck.check was given."""
