from moecheck._program import main

main()
