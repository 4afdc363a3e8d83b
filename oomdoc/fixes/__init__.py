"""The ways to use less memory, one file each. A new file with a `Fix` in it is found by itself."""
