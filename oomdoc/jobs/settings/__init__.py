"""What can be set in a job from outside, where each such thing is written, and how to change it."""
