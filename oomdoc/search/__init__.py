"""`probe` and `fit`: examine a job with trials, for its verdict, its ceilings and its fixes."""
