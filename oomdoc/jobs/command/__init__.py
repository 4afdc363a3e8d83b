"""A script as a job: running it unedited in a trial, choosing its batches, and noting how it trains."""
