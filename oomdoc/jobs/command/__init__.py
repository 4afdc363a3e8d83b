"""A script as a job: running it unedited, turning its settings, and shortening its epochs."""
