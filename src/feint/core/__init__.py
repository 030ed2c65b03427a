"""What every topic shares: options, findings, outcomes, arrays and the context of a call."""
