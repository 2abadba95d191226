"""Says what went wrong in a run. Each rule is a pure function from a log to a finding."""
