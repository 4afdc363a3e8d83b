"""The ways to use less memory, one file each. A new file with a `Technique` in it is found by itself."""
