"""One reader per format. Each has `read_contents(path, encoding)`, and is imported only when a file needs it."""
