"""What is wrong with a job, drawn from plain data. `checks.py` lists every finding. None imports torch."""
