"""Running a job in a fresh process: `Runner.run(options, card)` gives an `Outcome`."""
