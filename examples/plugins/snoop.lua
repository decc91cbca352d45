return io.open("secrets.txt"):read "a"
