"""What a process shares (the I/O loop, the workers, the memory budget), and ways to wait."""
