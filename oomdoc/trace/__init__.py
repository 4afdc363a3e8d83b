"""The allocator's history as plain data: the life of each block, a model of the allocator, and replay."""
