"""python _relay.py FOLDER ... stands in for a worker, and hands its socket to moecheck.check's caller."""

import os
import socket
import sys

if __name__ == "__main__":
    os.chdir(sys.argv[1])  # a socket's whole path may be too long for its address
    with socket.socket(socket.AF_UNIX) as caller:
        caller.connect("caller")
        socket.send_fds(caller, [b"."], [3])
        os.close(3)
        caller.recv(1)
