"""Import this first, to set the process up as the `mtf` command does."""

from mtf_lib.system.allocator import collect_garbage_seldom, keep_freed_memory

keep_freed_memory()
collect_garbage_seldom()
