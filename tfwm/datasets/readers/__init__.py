"""One module for each format. `read(path)` yields its `Episodes`, while their file is open."""
