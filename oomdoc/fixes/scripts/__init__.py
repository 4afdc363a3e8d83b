"""What the fixes share to change a script: its code, its switches, its training step, and the evidence on results."""
