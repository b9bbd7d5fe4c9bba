# Host code that the backends have in common: no arithmetic, and nothing of the reference.
# Headers alone, which are included by their relative paths.
moecheck_tests(moecheck_abi)
