"""What any part needs of the machine: errors, files, the cache and progress reports."""
