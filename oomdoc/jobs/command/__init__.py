"""A script as a job: running it unedited, overriding its settings, and shortening its epochs."""
