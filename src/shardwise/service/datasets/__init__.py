"""What is served: the mounts, their open arrays, and the memory lent to clients."""
