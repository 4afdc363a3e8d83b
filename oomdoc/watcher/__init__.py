"""Watches a job from inside its process, and says where its memory goes and who holds it."""
