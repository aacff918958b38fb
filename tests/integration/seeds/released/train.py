import sys

print("loss", sys.argv[1])
