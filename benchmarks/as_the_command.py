"""Import this first, to set the process up as the `mtf` command does."""

from mtf_lib.system.allocator import keep_freed_memory

keep_freed_memory()
