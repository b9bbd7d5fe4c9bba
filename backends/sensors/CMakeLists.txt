# Headers alone, which the cuda and hip backends include by their relative paths.
moecheck_tests(moecheck_abi)
